//! What a caller must hold for a request.

use serde::{Deserialize, Serialize};
use waggon_model::acl::{Access, Area, Capability, Grants, Holder, PoolAccess, VariableAccess};
use waggon_model::{AllocId, DeploymentId, EvalId, Namespace, NodeId, Secret};

/// What a caller must hold for a request to be served.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// The token is not even looked at, and the handler is given no grants.
    Nothing,
    /// Any valid token, or a running task's identity.
    Identity,
    /// No token or a valid one. The handler shows only what the caller's grants cover.
    Filtered,
    Namespace(&'a Namespace, Capability),
    /// One of two capabilities in this namespace.
    Either(&'a Namespace, [Capability; 2]),
    /// Anything at all in this namespace.
    Knowing(&'a Namespace),
    /// A listing. Its handler keeps the rows for which [`Scope::shows`] holds.
    Listing(&'a Scope, Capability),
    /// `read-job`, or to be a task there. A listing keeps what [`Grants::reads_services`] allows.
    Services(&'a Scope),
    /// A variable, by its path.
    Variable(&'a Namespace, &'a str, VariableAccess),
    /// A listing of variables. It keeps what [`Grants::allows_variable`] allows to be listed.
    Variables(&'a Scope),
    /// The capability in the namespace of this allocation.
    Alloc(AllocId, Capability),
    Eval(EvalId, Capability),
    Deployment(DeploymentId, Capability),
    Pool(&'a str, PoolAccess),
    Nodes(Access),
    Agent(Access),
    Operator(Access),
    Quotas(Access),
    ListPlugins,
    ReadPlugins,
    Management,
    /// The caller is this node, and proves it by its secret. The handler is given no grants.
    BeNode(NodeId, &'a Secret),
    /// A server made the call itself, and did not just pass it on. The handler is given no grants.
    BeServer,
}

impl Need<'_> {
    /// Whether a token decides it.
    pub fn takes_token(&self) -> bool {
        !matches!(self, Self::Nothing | Self::BeNode(..) | Self::BeServer)
    }

    /// `owner` is the namespace of the allocation, evaluation or deployment that is named. If there
    /// is no such thing, only a caller who could hold it somewhere may learn that.
    pub fn is_met_by(&self, grants: &Grants, owner: Option<&Namespace>) -> bool {
        let within = |namespace: Option<&Namespace>, capability| match namespace {
            Some(namespace) => grants.allows(namespace, capability),
            None => grants.allows_somewhere(capability),
        };
        match *self {
            Self::Nothing | Self::Filtered => true,
            Self::Identity => grants.is_management || grants.holder != Holder::Anonymous,
            Self::Namespace(namespace, capability) => grants.allows(namespace, capability),
            Self::Either(namespace, both) => {
                both.iter().any(|capability| grants.allows(namespace, *capability))
            }
            Self::Knowing(namespace) => grants.knows(namespace),
            Self::Listing(scope, capability) => within(scope.only(), capability),
            Self::Services(scope) => grants.reads_services(scope.only()),
            Self::Variable(space, path, access) => grants.allows_variable(space, path, access),
            Self::Variables(scope) => grants.lists_variables(scope.only()),
            Self::Alloc(_, capability)
            | Self::Eval(_, capability)
            | Self::Deployment(_, capability) => within(owner, capability),
            Self::Pool(pool, access) => grants.allows_pool(pool, access),
            Self::Nodes(access) => grants.allows_area(Area::Node, access),
            Self::Agent(access) => grants.allows_area(Area::Agent, access),
            Self::Operator(access) => grants.allows_area(Area::Operator, access),
            Self::Quotas(access) => grants.allows_area(Area::Quota, access),
            Self::ListPlugins => grants.lists_plugins(),
            Self::ReadPlugins => grants.allows_area(Area::Plugin, Access::Read),
            Self::Management => grants.is_management,
            Self::BeNode(..) | Self::BeServer => false,
        }
    }
}

/// The namespaces that a listing covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    One(Namespace),
    All,
}

impl Scope {
    /// Gives the namespace, if the caller asked for just one.
    pub fn only(&self) -> Option<&Namespace> {
        match self {
            Self::One(only) => Some(only),
            Self::All => None,
        }
    }

    /// Whether the caller asked for this namespace. It says nothing of what the caller may see.
    pub fn covers(&self, namespace: &Namespace) -> bool {
        self.only().is_none_or(|only| only == namespace)
    }

    /// Whether a row of this namespace belongs in this caller's listing.
    pub fn shows(&self, grants: &Grants, capability: Capability, namespace: &Namespace) -> bool {
        self.covers(namespace) && grants.allows(namespace, capability)
    }
}
