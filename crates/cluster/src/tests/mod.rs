//! Whole clusters around a toy machine, on a simulated network.

mod calls;

mod membership;
mod tls;
mod toy;

use waggon_model::{HttpAddr, PeerAddr, Region, RpcAddr, ServerId};

use crate::{Profile, Server};
pub(crate) use toy::Toy;

type World = crate::simulation::World<toy::ToyServer>;

#[test]
fn no_acknowledged_write_is_lost_and_no_read_is_stale() {
    crate::simulation::survive_faults::<toy::ToyServer>(4..8);
}

pub(crate) fn server(n: u8) -> Server {
    let profile = Profile {
        name: format!("s{n}"),
        region: Region::default(),
        datacenter: "dc1".into(),
        http: HttpAddr::new(([10, 0, 0, n], 4646).into()),
        rpc: RpcAddr::new(([10, 0, 0, n], 4647).into()),
        peer: PeerAddr::new(([10, 1, 0, n], 4648).into()),
        version: "1.0.0".into(),
        feature_level: 1,
        bootstrap_expect: 3,
        non_voter: false,
    };
    Server { id: ServerId::from_u128(n.into()), profile }
}

/// Raft's own test suite asks for this.
impl Default for Server {
    fn default() -> Self {
        server(0)
    }
}
