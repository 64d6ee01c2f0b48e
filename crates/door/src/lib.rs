//! Which connections a listener takes.
//!
//! Promise: no one address takes all of a listener's connections, and connections never take the
//! descriptors that the log, snapshots and tasks need.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

/// Counts one listener's connections by the address that they come from.
#[derive(Clone, Default)]
pub struct Door(Arc<Mutex<BTreeMap<IpAddr, usize>>>);

/// Counts as a connection for as long as it lives.
pub struct Seat(Door, IpAddr);

impl Door {
    /// None if the address has `most` seats already. 0 is any number.
    pub fn admit(&self, ip: IpAddr, most: usize) -> Option<Seat> {
        let mut seats = self.0.lock();
        let taken = seats.entry(ip).or_default();
        (most == 0 || *taken < most).then(|| {
            *taken += 1;
            Seat(self.clone(), ip)
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.0.0.lock();
        if let Some(taken @ 2..) = seats.remove(&self.1) {
            seats.insert(self.1, taken - 1);
        }
    }
}

/// Who connects at a listener. Callers are refused first, so that heartbeats still get in.
#[derive(Clone, Copy)]
pub enum Guest {
    Caller,
    Agent,
}

impl Guest {
    /// Whether a socket that was just accepted may be kept. The kernel gives out the lowest free
    /// number, so a high one means that few are left.
    pub fn may_keep(self, socket: &impl AsRawFd) -> bool {
        let limit = getrlimit(Resource::Nofile).current;
        limit.is_none_or(|limit| (socket.as_raw_fd() as u64) < self.share_of(limit))
    }

    fn share_of(self, descriptors: u64) -> u64 {
        match self {
            Self::Caller => descriptors - descriptors / 4,
            Self::Agent => descriptors - descriptors / 8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_its_own_seats_and_gets_them_back() {
        let (door, one, other) = (Door::default(), [10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        let mut seats = vec![door.admit(one, 2).unwrap(), door.admit(one, 2).unwrap()];
        assert!(door.admit(one, 2).is_none());
        assert!(door.admit(other, 2).is_some() && door.admit(one, 0).is_some());
        seats.pop();
        assert!(door.admit(one, 2).is_some());
        seats.clear();
        assert!(door.0.lock().is_empty());
    }
}
