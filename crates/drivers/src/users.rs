//! The host's users, and those that tasks may not run as.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{StartError, sys};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub home: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// Takes a name or a number. It blocks while a directory service answers.
    pub fn find(name: &str) -> Result<Self, String> {
        match sys::find_user(name) {
            Ok(Some(user)) => Ok(user),
            Ok(None) => Err(format!("this node has no user {name:?}")),
            Err(error) => Err(format!("cannot look up user {name:?}: {error}")),
        }
    }
}

/// A plugin's `denied_host_uids` and `denied_host_gids`.
#[derive(Clone, Debug, Default)]
pub struct DeniedIds {
    pub uids: Vec<RangeInclusive<u32>>,
    pub gids: Vec<RangeInclusive<u32>>,
}

impl DeniedIds {
    /// With no user, the task would run as the agent does.
    pub(crate) fn check(&self, user: Option<&User>) -> Result<(), StartError> {
        let (uid, gids) = match user {
            Some(user) => (user.uid, [&[user.gid], &user.groups[..]].concat()),
            None => {
                (rustix::process::geteuid().as_raw(), vec![rustix::process::getegid().as_raw()])
            }
        };
        for (kind, ids, denied) in [("uid", vec![uid], &self.uids), ("gid", gids, &self.gids)] {
            if let Some(id) = ids.iter().find(|id| denied.iter().any(|range| range.contains(id))) {
                let why = format!("this node's denied_host_{kind}s forbids running as {kind} {id}");
                return Err(StartError::Config(why));
            }
        }
        Ok(())
    }
}
