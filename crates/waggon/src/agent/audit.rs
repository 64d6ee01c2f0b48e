//! The audit log's file: one JSON object on each line, rotated by size and age.
//!
//! Promise: with the guarantee `enforced`, a request is served only once its entry is on disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use waggon_api::AuditLog;
use waggon_cluster::Platform;
use waggon_model::acl::fits;
use waggon_model::{AccessorId, Timestamp};
use waggon_protocol::Error;
use waggon_spec::agent::{AgentConfig, AuditFilter, AuditSink, Delivery};

use super::Settings;

struct Log {
    filters: Vec<AuditFilter>,
    is_enforced: bool,
    sink: Arc<Mutex<Sink>>,
    platform: Platform,
}

struct Sink {
    path: PathBuf,
    mode: u32,
    /// Each of these is no limit when zero.
    most_bytes: u64,
    longest: Duration,
    most_files: usize,
    /// With when it was begun.
    file: Option<(File, SystemTime)>,
}

/// None unless it is enabled.
pub(super) fn open(settings: &Settings) -> Result<Option<Arc<dyn AuditLog>>> {
    let audit = &settings.config.audit;
    let open = || {
        ensure!(audit.sinks.len() <= 1, "there can be only one sink");
        let block = audit.sinks.first().cloned().unwrap_or_default();
        let mut sink = Sink::new(&block, settings.data_dir().join("audit/audit.log"))?;
        let path = sink.path.clone();
        sink.file().with_context(|| format!("cannot write {}", path.display()))?;
        let (filters, sink) = (audit.filters.clone(), Arc::new(Mutex::new(sink)));
        let is_enforced = block.delivery_guarantee == Delivery::Enforced;
        Ok(Arc::new(Log { filters, is_enforced, sink, platform: Platform::real() }) as _)
    };
    let opened = audit.enabled.then(open).transpose();
    settings.at(&[AgentConfig::AUDIT], opened.map_err(|why| format!("{why:#}")))
}

impl AuditLog for Log {
    fn wants(&self, stage: &str, operation: &str, path: &str) -> bool {
        let has = |patterns: &[String], text| patterns.iter().any(|it| fits(it, text));
        !self.filters.iter().any(|it| {
            has(&it.stages, stage) && has(&it.operations, operation) && has(&it.endpoints, path)
        })
    }

    fn write(&self, entry: Value) -> BoxFuture<'_, Result<(), Error>> {
        let (sink, is_enforced) = (self.sink.clone(), self.is_enforced);
        let write = move || {
            let file = sink.lock().append(format!("{entry}\n").as_bytes())?;
            // Outside the lock, so that requests share the wait for the disk.
            if is_enforced { file.sync_data() } else { Ok(()) }
        };
        Box::pin(async move {
            let Err(error) = self.platform.blocking(write).await.flatten() else { return Ok(()) };
            tracing::error!(%error, "cannot write the audit log");
            if is_enforced { Err(Error::internal("cannot write the audit log")) } else { Ok(()) }
        })
    }

    fn new_id(&self) -> String {
        let id: AccessorId = self.platform.new_id();
        id.to_string()
    }
}

impl Sink {
    fn new(block: &AuditSink, default_path: PathBuf) -> Result<Self> {
        Ok(Self {
            path: if block.path.is_empty() { default_path } else { block.path.clone().into() },
            mode: u32::from_str_radix(&block.mode, 8)
                .context("mode is not octal, as in \"0600\"")?,
            most_bytes: block.rotate_bytes,
            longest: block.rotate_duration.to_std(),
            most_files: block.rotate_max_files as usize,
            file: None,
        })
    }

    fn file(&mut self) -> io::Result<&(File, SystemTime)> {
        if let Some(open) = self.file.take() {
            return Ok(self.file.insert(open));
        }
        if let Some(dir) = self.path.parent() {
            // Tasks of other users must be able to pass through the data directory.
            DirBuilder::new().recursive(true).mode(0o711).create(dir)?;
        }
        let file = File::options().create(true).append(true).mode(self.mode).open(&self.path)?;
        let begun = file.metadata()?.created().unwrap_or_else(|_| SystemTime::now());
        Ok(self.file.insert((file, begun)))
    }

    /// Gives the file that now holds the line.
    fn append(&mut self, line: &[u8]) -> io::Result<File> {
        let (file, begun) = self.file()?;
        let (size, age) = (file.metadata()?.len(), begun.elapsed().unwrap_or_default());
        let is_full = (1..size + line.len() as u64).contains(&self.most_bytes);
        if size > 0 && (is_full || (!self.longest.is_zero() && age >= self.longest)) {
            self.rotate()?;
        }
        let mut file = &self.file()?.0;
        file.write_all(line).and_then(|()| file.try_clone())
    }

    /// An earlier file has the time of its end after its name.
    fn rotate(&mut self) -> io::Result<()> {
        let (stem, now) = (format!("{}.", self.path.display()), Timestamp::from(SystemTime::now()));
        self.file = None;
        fs::rename(&self.path, format!("{stem}{}", now.as_nanos()))?;
        let Some(dir) = self.path.parent().filter(|_| self.most_files > 0) else { return Ok(()) };
        let ended = |path: &PathBuf| path.to_str()?.strip_prefix(&stem)?.parse::<u64>().ok();
        let mut earlier: Vec<_> = fs::read_dir(dir)?.flatten().map(|it| it.path()).collect();
        earlier.retain(|path| ended(path).is_some());
        earlier.sort_by_key(ended);
        earlier.iter().rev().skip(self.most_files).try_for_each(fs::remove_file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_whole_lines_and_the_newest_files() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("audit.log.mine"), "kept\n").unwrap();
        let block = AuditSink { rotate_bytes: 5, rotate_max_files: 2, ..AuditSink::default() };
        let mut sink = Sink::new(&block, dir.path().join("audit.log")).unwrap();
        for number in 1..=7 {
            sink.append(format!("{number}\n").as_bytes()).unwrap();
        }
        let files = fs::read_dir(dir.path()).unwrap();
        let mut texts: Vec<_> =
            files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        texts.sort();
        assert_eq!(texts, ["3\n4\n", "5\n6\n", "7\n", "kept\n"]);
    }
}
