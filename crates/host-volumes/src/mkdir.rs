//! The built-in plugin, whose volume is a directory. It sets no limit on the size.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::Path;

use waggon_model::storage::Parameters;

use crate::records::sync_dir;

/// What a volume's `parameters` ask of its directory.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Ownership {
    mode: u32,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Ownership {
    pub(crate) fn of(parameters: &Parameters) -> Result<Self, String> {
        if let Some(key) =
            parameters.keys().find(|key| !["mode", "uid", "gid"].contains(&key.as_str()))
        {
            return Err(format!("it has no parameter {key:?}; it takes mode, uid and gid"));
        }
        let read = |key: &str, radix, most, kind| {
            let number = |text: &String| {
                let number = u32::from_str_radix(text, radix).ok().filter(|number| *number <= most);
                number.ok_or_else(|| format!("the parameter {key} must be {kind}, not {text:?}"))
            };
            parameters.get(key).map(number).transpose()
        };
        Ok(Self {
            mode: read("mode", 8, 0o7777, "an octal number such as \"0750\"")?.unwrap_or(0o700),
            uid: read("uid", 10, u32::MAX - 1, "a number")?,
            gid: read("gid", 10, u32::MAX - 1, "a number")?,
        })
    }
}

/// Makes the directory if it is absent. One that exists gets `ownership` only with `applies_anew`,
/// since its task may have changed that.
pub(crate) fn create(path: &Path, ownership: &Ownership, applies_anew: bool) -> io::Result<()> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    if path.is_dir() && !applies_anew {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o711).create(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    chown(path, ownership.uid, ownership.gid)?;
    fs::set_permissions(path, Permissions::from_mode(ownership.mode))?;
    [path, parent].into_iter().chain(parent.parent()).try_for_each(sync_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_parameter_is_refused_by_its_name() {
        let read = |key: &str, value: &str| Ownership::of(&[(key.into(), value.into())].into());
        assert_eq!(read("mode", "0750"), Ok(Ownership { mode: 0o750, uid: None, gid: None }));
        assert_eq!(read("uid", "70"), Ok(Ownership { mode: 0o700, uid: Some(70), gid: None }));
        assert_eq!(
            read("gid", "www").unwrap_err(),
            "the parameter gid must be a number, not \"www\""
        );
        assert!(read("mode", "0789").unwrap_err().contains("must be an octal number"));
        assert!(read("owner", "70").unwrap_err().contains("no parameter \"owner\""));
    }
}
