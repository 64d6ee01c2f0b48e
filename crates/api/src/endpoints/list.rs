//! The method and the path of every route of Nomad's API, with the request that it makes.

use serde_json::Value;
use waggon_protocol::{
    acl, admission, agent, agent_control, alloc_control, alloc_fs, allocs, deployments, evals,
    explain, identity, imports, jobs, members, mesh, namespaces, nodes, operator, root_keys,
    scheduling, search, services, status, usage, variables, versions, volumes,
};

use super::{Custom, Endpoint, Method, placeholders};

macro_rules! endpoints {
    ($($name:ident = $method:ident $pattern:literal -> $kind:ty;)*) => {
        #[cfg(test)]
        pub(super) const ALL: &[super::Operation] = &[$($name.operation),*];
        $(
            #[doc = concat!("The route `", stringify!($method), " ", $pattern, "`.")]
            pub const $name: Endpoint<$kind, { placeholders($pattern) }> =
                Endpoint::new(Method::$method, $pattern);
        )*
    };
}

endpoints! {
    // Jobs.
    LIST_JOBS = Get "/v1/jobs" -> jobs::ListJobs;
    REGISTER_JOB = Put "/v1/jobs" -> jobs::RegisterJob;
    PARSE_JOB = Put "/v1/jobs/parse" -> jobs::ParseJob;
    VALIDATE_JOB = Put "/v1/validate/job" -> jobs::ValidateJob;
    GET_JOB = Get "/v1/job/{*}" -> jobs::GetJob;
    UPDATE_JOB = Put "/v1/job/{*}" -> jobs::RegisterJob;
    STOP_JOB = Delete "/v1/job/{*}" -> jobs::StopJob;
    EVALUATE_JOB = Put "/v1/job/{*}/evaluate" -> jobs::EvaluateJob;
    EXPLAIN_JOB = Get "/v1/job/{*}/explain" -> explain::ExplainJob;
    GET_JOB_SUMMARY = Get "/v1/job/{*}/summary" -> jobs::GetJobSummary;
    GET_JOB_SUBMISSION = Get "/v1/job/{*}/submission" -> jobs::GetJobSubmission;
    LIST_JOB_ALLOCS = Get "/v1/job/{*}/allocations" -> jobs::ListJobAllocs;
    LIST_JOB_EVALS = Get "/v1/job/{*}/evaluations" -> jobs::ListJobEvals;
    LIST_JOB_DEPLOYMENTS = Get "/v1/job/{*}/deployments" -> jobs::ListJobDeployments;
    GET_LATEST_DEPLOYMENT = Get "/v1/job/{*}/deployment" -> jobs::GetLatestDeployment;
    LIST_JOB_ACTIONS = Get "/v1/job/{*}/actions" -> Custom<Value>;
    RUN_JOB_ACTION = Get "/v1/job/{*}/action" -> Custom<()>;

    // A job's versions, plans, scale and launches.
    LIST_VERSIONS = Get "/v1/job/{*}/versions" -> versions::ListVersions;
    PLAN_JOB = Put "/v1/job/{*}/plan" -> versions::PlanJob;
    REVERT_JOB = Put "/v1/job/{*}/revert" -> versions::RevertJob;
    SET_VERSION_STABLE = Put "/v1/job/{*}/stable" -> versions::EditVersion;
    TAG_VERSION = Put "/v1/job/{*}/versions/{}/tag" -> versions::EditVersion;
    UNTAG_VERSION = Delete "/v1/job/{*}/versions/{}/tag" -> versions::EditVersion;
    GET_SCALE_STATUS = Get "/v1/job/{*}/scale" -> versions::GetScaleStatus;
    SCALE_JOB = Put "/v1/job/{*}/scale" -> versions::ScaleJob;
    LIST_SCALING_POLICIES = Get "/v1/scaling/policies" -> versions::ListScalingPolicies;
    GET_SCALING_POLICY = Get "/v1/scaling/policy/{}" -> Custom<Value>;
    FORCE_LAUNCH = Put "/v1/job/{*}/periodic/force" -> versions::ForceLaunch;
    DISPATCH_JOB = Put "/v1/job/{*}/dispatch" -> versions::DispatchJob;
    DISPATCH_PAYLOAD = Put "/v1/job/{*}/dispatch/payload" -> Custom<versions::Dispatched>;

    // Allocations, with their tasks and files.
    LIST_ALLOCS = Get "/v1/allocations" -> allocs::ListAllocs;
    GET_ALLOC = Get "/v1/allocation/{}" -> allocs::GetAlloc;
    EXPLAIN_ALLOC = Get "/v1/allocation/{}/explain" -> explain::ExplainAlloc;
    STOP_ALLOC = Put "/v1/allocation/{}/stop" -> allocs::StopAlloc;
    GET_ALLOC_STATS = Get "/v1/client/allocation/{}/stats" -> usage::GetAllocStats;
    GET_ALLOC_CHECKS = Get "/v1/client/allocation/{}/checks" -> usage::GetAllocChecks;
    GET_ALLOC_CHECKS_ALIAS = Get "/v1/allocation/{}/checks" -> usage::GetAllocChecks;
    SIGNAL_ALLOC = Put "/v1/client/allocation/{}/signal" -> alloc_control::SignalAlloc;
    RESTART_ALLOC = Put "/v1/client/allocation/{}/restart" -> alloc_control::RestartAlloc;
    COLLECT_ALLOC = Put "/v1/client/allocation/{}/gc" -> alloc_control::CollectAlloc;
    COLLECT_ALLOC_BY_GET = Get "/v1/client/allocation/{}/gc" -> alloc_control::CollectAlloc;
    EXEC_IN_TASK = Get "/v1/client/allocation/{}/exec" -> Custom<()>;
    LIST_FILES = Get "/v1/client/fs/ls/{}" -> alloc_fs::ListFiles;
    STAT_FILE = Get "/v1/client/fs/stat/{}" -> alloc_fs::StatFile;
    READ_FILE = Get "/v1/client/fs/cat/{}" -> Custom<()>;
    READ_FILE_AT = Get "/v1/client/fs/readat/{}" -> Custom<()>;
    STREAM_FILE = Get "/v1/client/fs/stream/{}" -> Custom<()>;
    STREAM_LOGS = Get "/v1/client/fs/logs/{}" -> Custom<()>;

    // Evaluations and deployments.
    LIST_EVALS = Get "/v1/evaluations" -> evals::ListEvals;
    COUNT_EVALS = Get "/v1/evaluations/count" -> evals::CountEvals;
    DELETE_EVALS = Delete "/v1/evaluations" -> evals::DeleteEvals;
    GET_EVAL = Get "/v1/evaluation/{}" -> evals::GetEval;
    LIST_EVAL_ALLOCS = Get "/v1/evaluation/{}/allocations" -> evals::ListEvalAllocs;
    LIST_DEPLOYMENTS = Get "/v1/deployments" -> deployments::ListDeployments;
    GET_DEPLOYMENT = Get "/v1/deployment/{}" -> deployments::GetDeployment;
    LIST_DEPLOYMENT_ALLOCS = Get "/v1/deployment/allocations/{}" -> deployments::ListDeploymentAllocs;
    FAIL_DEPLOYMENT = Put "/v1/deployment/fail/{}" -> deployments::ControlDeployment;
    PAUSE_DEPLOYMENT = Put "/v1/deployment/pause/{}" -> deployments::ControlDeployment;
    PROMOTE_DEPLOYMENT = Put "/v1/deployment/promote/{}" -> deployments::ControlDeployment;
    SET_ALLOC_HEALTH = Put "/v1/deployment/allocation-health/{}" -> deployments::ControlDeployment;

    // Nodes and their pools.
    LIST_NODES = Get "/v1/nodes" -> nodes::ListNodes;
    GET_NODE = Get "/v1/node/{}" -> nodes::GetNode;
    EXPLAIN_NODE = Get "/v1/node/{}/explain" -> explain::ExplainNode;
    LIST_NODE_ALLOCS = Get "/v1/node/{}/allocations" -> nodes::ListNodeAllocs;
    SET_NODE_ELIGIBILITY = Put "/v1/node/{}/eligibility" -> nodes::UpdateNode;
    DRAIN_NODE = Put "/v1/node/{}/drain" -> nodes::UpdateNode;
    EVALUATE_NODE = Put "/v1/node/{}/evaluate" -> nodes::UpdateNode;
    PURGE_NODE = Put "/v1/node/{}/purge" -> nodes::UpdateNode;
    GET_HOST_STATS = Get "/v1/client/stats" -> usage::GetHostStats;
    GET_NODE_META = Get "/v1/client/metadata" -> alloc_control::ApplyNodeMeta;
    APPLY_NODE_META = Put "/v1/client/metadata" -> alloc_control::ApplyNodeMeta;
    COLLECT_ENDED_ALLOCS = Put "/v1/client/gc" -> alloc_control::CollectEndedAllocs;
    COLLECT_ENDED_ALLOCS_BY_GET = Get "/v1/client/gc" -> alloc_control::CollectEndedAllocs;
    LIST_POOLS = Get "/v1/node/pools" -> scheduling::ListPools;
    PUT_POOL = Put "/v1/node/pools" -> scheduling::PutPool;
    GET_POOL = Get "/v1/node/pool/{}" -> scheduling::GetPool;
    UPDATE_POOL = Put "/v1/node/pool/{}" -> scheduling::PutPool;
    DELETE_POOL = Delete "/v1/node/pool/{}" -> scheduling::DeletePool;
    LIST_POOL_NODES = Get "/v1/node/pool/{}/nodes" -> nodes::ListNodes;
    LIST_POOL_JOBS = Get "/v1/node/pool/{}/jobs" -> scheduling::ListPoolJobs;

    // Services and intentions.
    LIST_SERVICES = Get "/v1/services" -> services::ListServices;
    GET_SERVICE = Get "/v1/service/{}" -> services::GetService;
    DELETE_INSTANCE = Delete "/v1/service/{}/{*}" -> services::DeleteInstance;
    LIST_JOB_SERVICES = Get "/v1/job/{*}/services" -> services::ListJobServices;
    LIST_ALLOC_SERVICES = Get "/v1/allocation/{}/services" -> services::ListAllocServices;
    LIST_INTENTIONS = Get "/v1/connect/intentions" -> mesh::ListIntentions;
    PUT_INTENTION = Put "/v1/connect/intentions/exact" -> mesh::PutIntention;
    DELETE_INTENTION = Delete "/v1/connect/intentions/exact" -> mesh::DeleteIntention;
    CHECK_INTENTION = Get "/v1/connect/intentions/check" -> mesh::CheckIntention;

    // CSI volumes, their plugins and snapshots, and dynamic host volumes.
    LIST_VOLUMES = Get "/v1/volumes" -> Custom<Value>;
    GET_CSI_VOLUME = Get "/v1/volume/csi/{}" -> volumes::GetCsiVolume;
    REGISTER_CSI_VOLUME = Put "/v1/volume/csi/{}" -> volumes::PutCsiVolumes;
    DEREGISTER_CSI_VOLUME = Delete "/v1/volume/csi/{}" -> volumes::DeregisterCsiVolume;
    CREATE_CSI_VOLUME = Put "/v1/volume/csi/{}/create" -> volumes::PutCsiVolumes;
    DELETE_CSI_VOLUME = Delete "/v1/volume/csi/{}/delete" -> volumes::DeleteCsiVolume;
    DETACH_CSI_VOLUME = Delete "/v1/volume/csi/{}/detach" -> volumes::DetachCsiVolume;
    EXPLAIN_CSI_VOLUME = Get "/v1/volume/csi/{}/explain" -> explain::ExplainVolume;
    LIST_EXTERNAL_VOLUMES = Get "/v1/volumes/external" -> volumes::ListExternalVolumes;
    LIST_VOLUME_SNAPSHOTS = Get "/v1/volumes/snapshot" -> volumes::ListVolumeSnapshots;
    CREATE_VOLUME_SNAPSHOTS = Put "/v1/volumes/snapshot" -> volumes::CreateVolumeSnapshots;
    DELETE_VOLUME_SNAPSHOT = Delete "/v1/volumes/snapshot" -> volumes::DeleteVolumeSnapshot;
    LIST_PLUGINS = Get "/v1/plugins" -> Custom<Vec<waggon_protocol::views::PluginStub>>;
    GET_PLUGIN = Get "/v1/plugin/csi/{}" -> volumes::GetPlugin;
    CREATE_HOST_VOLUME = Put "/v1/volume/host/create" -> volumes::CreateHostVolume;
    REGISTER_HOST_VOLUME = Put "/v1/volume/host/register" -> volumes::RegisterHostVolume;
    GET_HOST_VOLUME = Get "/v1/volume/host/{}" -> volumes::GetHostVolume;
    DELETE_HOST_VOLUME = Delete "/v1/volume/host/{}/delete" -> volumes::DeleteHostVolume;
    DELETE_HOST_VOLUME_ALIAS = Delete "/v1/volume/host/{}" -> volumes::DeleteHostVolume;
    EXPLAIN_HOST_VOLUME = Get "/v1/volume/host/{}/explain" -> explain::ExplainVolume;
    LIST_STICKY_CLAIMS = Get "/v1/volumes/claims" -> volumes::ListStickyClaims;
    DELETE_STICKY_CLAIM = Delete "/v1/volumes/claim/{}" -> volumes::DeleteStickyClaim;

    // Variables and root keys.
    LIST_VARIABLES = Get "/v1/vars" -> variables::ListVariables;
    GET_VARIABLE = Get "/v1/var/{*}" -> variables::GetVariable;
    PUT_VARIABLE = Put "/v1/var/{*}" -> Custom<variables::VariableView>;
    DELETE_VARIABLE = Delete "/v1/var/{*}" -> Custom<()>;
    LIST_ROOT_KEYS = Get "/v1/operator/keyring/keys" -> root_keys::ListRootKeys;
    ROTATE_ROOT_KEY = Put "/v1/operator/keyring/rotate" -> root_keys::RotateRootKey;
    REMOVE_ROOT_KEY = Delete "/v1/operator/keyring/key/{}" -> root_keys::RemoveRootKey;
    EXPORT_ROOT_KEYS = Get "/v1/operator/snapshot/keys" -> root_keys::ExportRootKeys;
    IMPORT_ROOT_KEYS = Put "/v1/operator/snapshot/keys" -> root_keys::ImportRootKeys;

    // Namespaces and quotas.
    LIST_NAMESPACES = Get "/v1/namespaces" -> namespaces::ListNamespaces;
    PUT_NAMESPACE = Put "/v1/namespace" -> namespaces::PutNamespace;
    GET_NAMESPACE = Get "/v1/namespace/{}" -> namespaces::GetNamespace;
    UPDATE_NAMESPACE = Put "/v1/namespace/{}" -> namespaces::PutNamespace;
    DELETE_NAMESPACE = Delete "/v1/namespace/{}" -> acl::DeleteAccessRecord;
    LIST_QUOTAS = Get "/v1/quotas" -> namespaces::ListQuotas;
    PUT_QUOTA = Put "/v1/quota" -> namespaces::PutQuota;
    GET_QUOTA = Get "/v1/quota/{}" -> namespaces::GetQuota;
    UPDATE_QUOTA = Put "/v1/quota/{}" -> namespaces::PutQuota;
    DELETE_QUOTA = Delete "/v1/quota/{}" -> acl::DeleteAccessRecord;
    LIST_QUOTA_USAGES = Get "/v1/quota-usages" -> namespaces::ListQuotaUsages;
    GET_QUOTA_USAGE = Get "/v1/quota/usage/{}" -> Custom<namespaces::QuotaUsage>;

    // Tokens, policies, roles and logins.
    BOOTSTRAP_ACL = Put "/v1/acl/bootstrap" -> acl::BootstrapAcl;
    LIST_TOKENS = Get "/v1/acl/tokens" -> acl::ListTokens;
    PUT_TOKEN = Put "/v1/acl/token" -> acl::PutToken;
    MAKE_ONE_TIME_TOKEN = Put "/v1/acl/token/onetime" -> acl::MakeOneTimeToken;
    EXCHANGE_ONE_TIME_TOKEN = Put "/v1/acl/token/onetime/exchange" -> acl::ExchangeOneTimeToken;
    GET_OWN_TOKEN = Get "/v1/acl/token/self" -> acl::GetToken;
    GET_TOKEN = Get "/v1/acl/token/{}" -> acl::GetToken;
    UPDATE_TOKEN = Put "/v1/acl/token/{}" -> acl::PutToken;
    DELETE_TOKEN = Delete "/v1/acl/token/{}" -> acl::DeleteAccessRecord;
    LIST_POLICIES = Get "/v1/acl/policies" -> acl::ListPolicies;
    LIST_OWN_POLICIES = Get "/v1/acl/policy/self" -> acl::ListPolicies;
    GET_POLICY = Get "/v1/acl/policy/{}" -> acl::GetPolicy;
    PUT_POLICY = Put "/v1/acl/policy/{}" -> acl::PutPolicy;
    DELETE_POLICY = Delete "/v1/acl/policy/{}" -> acl::DeleteAccessRecord;
    LIST_ROLES = Get "/v1/acl/roles" -> acl::ListRoles;
    PUT_ROLE = Put "/v1/acl/role" -> acl::PutRole;
    GET_ROLE = Get "/v1/acl/role/{}" -> acl::GetRole;
    GET_ROLE_BY_NAME = Get "/v1/acl/role/name/{}" -> acl::GetRole;
    UPDATE_ROLE = Put "/v1/acl/role/{}" -> acl::PutRole;
    DELETE_ROLE = Delete "/v1/acl/role/{}" -> acl::DeleteAccessRecord;
    LIST_AUTH_METHODS = Get "/v1/acl/auth-methods" -> acl::ListAuthMethods;
    PUT_AUTH_METHOD = Put "/v1/acl/auth-method" -> acl::PutAuthMethod;
    GET_AUTH_METHOD = Get "/v1/acl/auth-method/{}" -> acl::GetAuthMethod;
    UPDATE_AUTH_METHOD = Put "/v1/acl/auth-method/{}" -> acl::PutAuthMethod;
    DELETE_AUTH_METHOD = Delete "/v1/acl/auth-method/{}" -> acl::DeleteAccessRecord;
    LIST_BINDING_RULES = Get "/v1/acl/binding-rules" -> acl::ListBindingRules;
    PUT_BINDING_RULE = Put "/v1/acl/binding-rule" -> acl::PutBindingRule;
    GET_BINDING_RULE = Get "/v1/acl/binding-rule/{}" -> acl::GetBindingRule;
    UPDATE_BINDING_RULE = Put "/v1/acl/binding-rule/{}" -> acl::PutBindingRule;
    DELETE_BINDING_RULE = Delete "/v1/acl/binding-rule/{}" -> acl::DeleteAccessRecord;
    BEGIN_OIDC_LOGIN = Put "/v1/acl/oidc/auth-url" -> acl::BeginOidcLogin;
    COMPLETE_OIDC_LOGIN = Put "/v1/acl/oidc/complete-auth" -> acl::CompleteOidcLogin;
    LOG_IN = Put "/v1/acl/login" -> acl::LogIn;
    GET_SIGNING_KEYS = Get "/.well-known/jwks.json" -> identity::GetSigningKeys;
    DESCRIBE_ISSUER = Get "/.well-known/openid-configuration" -> identity::DescribeIssuer;

    // Agents, and their place in the cluster.
    DESCRIBE_AGENT = Get "/v1/agent/self" -> agent::DescribeAgent;
    DESCRIBE_HOST = Get "/v1/agent/host" -> agent_control::DescribeHost;
    CHECK_AGENT_HEALTH = Get "/v1/agent/health" -> Custom<agent_control::AgentHealth>;
    FOLLOW_AGENT_LOG = Get "/v1/agent/monitor" -> Custom<()>;
    GET_METRICS = Get "/v1/metrics" -> Custom<Value>;
    LIST_KNOWN_SERVERS = Get "/v1/agent/servers" -> agent_control::ListKnownServers;
    SET_KNOWN_SERVERS = Put "/v1/agent/servers" -> agent_control::SetKnownServers;
    LIST_REGIONS = Get "/v1/regions" -> members::ListRegions;
    LIST_MEMBERS = Get "/v1/agent/members" -> members::ListMembers;
    JOIN = Put "/v1/agent/join" -> members::Join;
    FORCE_LEAVE = Put "/v1/agent/force-leave" -> members::ForceLeave;
    LIST_GOSSIP_KEYS = Get "/v1/agent/keyring/list" -> members::ManageGossipKeys;
    INSTALL_GOSSIP_KEY = Put "/v1/agent/keyring/install" -> members::ManageGossipKeys;
    USE_GOSSIP_KEY = Put "/v1/agent/keyring/use" -> members::ManageGossipKeys;
    REMOVE_GOSSIP_KEY = Put "/v1/agent/keyring/remove" -> members::ManageGossipKeys;
    CREATE_JOIN_TOKEN = Put "/v1/join-token" -> admission::CreateJoinToken;
    LIST_JOIN_TOKENS = Get "/v1/join-tokens" -> admission::ListJoinTokens;
    REVOKE_JOIN_TOKEN = Delete "/v1/join-token/{}" -> admission::RevokeJoinToken;
    INTRODUCE_CLIENT = Put "/v1/acl/identity/client-introduction-token" -> admission::IntroduceClient;
    GET_AUTHORITY = Get "/v1/operator/authority" -> admission::GetAuthority;
    ROTATE_AUTHORITY = Put "/v1/operator/authority/rotate" -> Custom<admission::AuthorityView>;
    GET_LEADER = Get "/v1/status/leader" -> status::GetLeader;
    LIST_PEERS = Get "/v1/status/peers" -> status::ListPeers;

    // Raft, snapshots and imports.
    GET_RAFT_GROUP = Get "/v1/operator/raft/configuration" -> operator::GetRaftGroup;
    REMOVE_PEER = Delete "/v1/operator/raft/peer" -> operator::RemovePeer;
    TRANSFER_LEADERSHIP = Put "/v1/operator/raft/transfer-leadership" -> operator::TransferLeadership;
    GET_AUTOPILOT = Get "/v1/operator/autopilot/configuration" -> operator::GetAutopilot;
    SET_AUTOPILOT = Put "/v1/operator/autopilot/configuration" -> operator::SetAutopilot;
    GET_GROUP_HEALTH = Get "/v1/operator/autopilot/health" -> Custom<operator::GroupHealth>;
    SAVE_SNAPSHOT = Get "/v1/operator/snapshot" -> Custom<()>;
    RESTORE_SNAPSHOT = Put "/v1/operator/snapshot" -> Custom<()>;
    GET_IMPORT_NOTE = Get "/v1/operator/import/{*}" -> imports::GetImportNote;
    PUT_IMPORT_NOTE = Put "/v1/operator/import/{*}" -> imports::PutImportNote;

    // The scheduler, and the region as a whole.
    GET_SCHEDULER_CONFIG = Get "/v1/operator/scheduler/configuration" -> scheduling::GetSchedulerConfig;
    SET_SCHEDULER_CONFIG = Put "/v1/operator/scheduler/configuration" -> scheduling::SetSchedulerConfig;
    DESCRIBE_SCHEDULERS = Get "/v1/agent/schedulers" -> scheduling::DescribeSchedulers;
    GET_WORKER_CONFIG = Get "/v1/agent/schedulers/config" -> scheduling::DescribeSchedulers;
    SET_WORKER_CONFIG = Put "/v1/agent/schedulers/config" -> scheduling::DescribeSchedulers;
    COLLECT_GARBAGE = Put "/v1/system/gc" -> scheduling::CollectGarbage;
    RECONCILE_SUMMARIES = Put "/v1/system/reconcile/summaries" -> scheduling::ReconcileSummaries;
    SEARCH = Put "/v1/search" -> search::Search;
    FUZZY_SEARCH = Put "/v1/search/fuzzy" -> search::FuzzySearch;
    WATCH_EVENTS = Get "/v1/event/stream" -> Custom<()>;
    DESCRIBE_API = Get "/v1/openapi.json" -> Custom<Value>;
}
