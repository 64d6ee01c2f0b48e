//! The state: its tables, and the indexes that are derived from them.
//!
//! Invariant: an index is a function of the tables alone, so a server that replayed a log and one
//! that loaded a snapshot agree. A row of an indexed table is written only through `State::store`.

mod change;
mod claims;
mod declare;
mod header;
mod indexes;
mod records;
mod rows;
mod storage;
pub(crate) mod timers;

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use waggon_model::acl::AccessRecord;
use waggon_model::admission::{Enrolment, JoinTokenRecord};
use waggon_model::mesh::{Intention, VirtualAddress};
use waggon_model::storage::{Attachment, CsiVolume, DynamicVolume, StickyClaim, VolumeUser};
use waggon_model::{
    Alloc, Deployment, Eval, Instance, JobKey, JobRecord, JobSummary, ListedServer, Node, NodeId,
    NodePool, RootKey, Secret, Variable,
};

pub use self::change::Delta;
pub use self::claims::Claims;
pub(crate) use self::declare::{Announced, Row};
use self::declare::{Listed, Saved, tables};
pub use self::header::{Header, Identity};
pub(crate) use self::indexes::ByAge;
pub use self::indexes::EvalStage;
use self::indexes::Indexes;
pub use self::records::{NodeRecord, Restorer};
pub use self::rows::Revision;
pub(crate) use self::storage::UserKey;

// A snapshot has the tables in this order, and a row comes after those that it refers to. The names
// of records and indexes are stored, and so is the order of the indexes' numbers.
tables! {
    pools: NodePool {
        saved as Pool(Arc<NodePool>), "Node pools";
        announced as Pool, index Pools = 5, removal_index: true;
    }
    /// Namespaces, quotas and all of access control.
    access: AccessRecord {
        saved as Access(Arc<AccessRecord>), "Namespaces, quotas and ACL records";
        announced as Access, index Access = 6, removal_index: false;
    }
    root_keys: RootKey {
        saved as RootKey(Arc<RootKey>), "Root keys";
        announced as RootKey, index RootKeys = 8, removal_index: false;
    }
    variables: Variable {
        saved as Variable(Arc<Variable>), "Variables";
        announced as Variable, index Variables = 7, removal_index: true;
    }
    nodes: Node {
        saved as Node(NodeRecord), "Nodes";
        announced as Node, index Nodes = 4, removal_index: true;
    }
    /// The bodies of jobs. One goes with the last version or allocation that refers to it.
    revisions: Revision {
        saved as Revision(Arc<Revision>), "Job revisions";
        announced with Job;
    }
    jobs: JobRecord {
        saved as Job(Arc<JobRecord>), "Jobs";
        announced as Job, index Jobs = 0, removal_index: true;
    }
    summaries: JobSummary {
        saved as Summary(Arc<JobSummary>), "Job summaries";
        announced with Summary;
    }
    deployments: Deployment {
        saved as Deployment(Arc<Deployment>), "Deployments";
        announced as Deployment, index Deployments = 3, removal_index: true;
    }
    /// The service catalog.
    services: Instance {
        saved as Service(Arc<Instance>), "Service instances";
        announced as Service, index Services = 9, removal_index: true;
    }
    virtual_addresses: VirtualAddress {
        saved as VirtualAddress(Arc<VirtualAddress>), "Virtual addresses";
        announced with Service;
    }
    evals: Eval {
        saved as Eval(Arc<Eval>), "Evaluations";
        announced as Eval, index Evals = 2, removal_index: true;
    }
    allocs: Alloc {
        saved as Alloc(Arc<Alloc>), "Allocations";
        announced as Alloc, index Allocs = 1, removal_index: true;
    }
    join_tokens: JoinTokenRecord {
        saved as JoinToken(Arc<JoinTokenRecord>), "Join tokens";
        announced as JoinToken, index JoinTokens = 12, removal_index: false;
    }
    enrolments: Enrolment {
        saved as Enrolment(Arc<Enrolment>), "Enrolments of nodes";
        announced as Enrolment, index Enrolments = 13, removal_index: false;
    }
    csi_volumes: CsiVolume {
        saved as CsiVolume(Arc<CsiVolume>), "CSI volumes";
        announced as CsiVolume, index Volumes = 14, removal_index: true;
    }
    host_volumes: DynamicVolume {
        saved as HostVolume(Arc<DynamicVolume>), "Host volumes";
        announced as HostVolume, index Volumes, removal_index: true;
    }
    attachments: Attachment {
        saved as Attachment(Arc<Attachment>), "Attachments of volumes";
        announced as Attachment, index Volumes, removal_index: false;
    }
    volume_users: VolumeUser {
        saved as VolumeUser(Arc<VolumeUser>), "Users of volumes";
        announced as VolumeUser, index Volumes, removal_index: false;
    }
    sticky_claims: StickyClaim {
        saved as StickyClaim(Arc<StickyClaim>), "Sticky claims";
        announced as StickyClaim, index Volumes, removal_index: false;
    }
    intentions: Intention {
        saved within Header;
        announced as Intention, index Settings, removal_index: false;
    }
}
