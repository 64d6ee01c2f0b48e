//! Reads the file of a node pool: a `node_pool` block, or the API's JSON.

use waggon_derive::block;
use waggon_model::job::TextMap;
use waggon_model::{Algorithm, NodePool, PoolScheduler};

use crate::agent::{LANGUAGE, entries};
use crate::decode::{Decoder, Dialect};
use crate::placed::Placed;
use crate::source::{Sources, Span};
use crate::{Diagnostics, Source};

#[block(config)]
struct PoolFile {
    node_pool: Option<Pool>,
}

#[block(config, zeroed)]
struct Pool {
    #[key(label)]
    name: String,
    description: String,
    meta: TextMap,
    scheduler_config: Option<Scheduler>,
}

#[block(config)]
struct Scheduler {
    scheduler_algorithm: Option<Algorithm>,
    memory_oversubscription_enabled: Option<bool>,
}

pub fn parse(file: &Source) -> Result<NodePool, Diagnostics> {
    let unreadable =
        |why: serde_json::Error| Diagnostics::unplaced(format!("{}: {why}", file.name()));
    if file.is_json() {
        return serde_json::from_str(file.text()).map_err(unreadable);
    }
    let (mut sources, mut decoder) = (Sources::default(), Decoder::new(Dialect::Config, LANGUAGE));
    let entries = entries(file, &mut sources).map_err(|fault| sources.errors(vec![fault]))?;
    let fields = decoder.fields(PoolFile::SCHEMA, "a node pool's file", &entries);
    if !decoder.faults.is_empty() {
        return Err(sources.errors(decoder.faults));
    }
    let read: PoolFile = serde_json::from_value(Placed::map(fields, Span::default()).to_json())
        .map_err(unreadable)?;
    let pool = read.node_pool.ok_or_else(|| {
        sources.errors(vec![Span::default().fault("this file has no node_pool block")])
    })?;
    Ok(NodePool {
        name: pool.name.into(),
        description: pool.description,
        meta: pool.meta,
        scheduler: pool.scheduler_config.map(|it| PoolScheduler {
            algorithm: it.scheduler_algorithm,
            memory_oversubscription: it.memory_oversubscription_enabled,
        }),
        ..NodePool::default()
    })
}
