//! Real servers through elections, partitions and crashes. Each write registers a job.

use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt};
use serde_json::json;
use waggon_cluster::simulation::{Mark, Subject, survive_faults};
use waggon_cluster::{Cluster, Platform, StartError};
use waggon_model::Namespace;
use waggon_protocol::jobs::{ListJobs, RegisterJob};
use waggon_protocol::{Answer, Call, Error, Scope, Service};
use waggon_server::{Config, FEATURE_LEVEL, Server};

struct Real(Arc<Server>);

impl Service for Real {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        self.0.call(call)
    }
}

impl Subject for Real {
    fn boot(
        platform: Platform,
        mut cluster: waggon_cluster::Config,
    ) -> BoxFuture<'static, Result<Arc<Self>, StartError>> {
        cluster.profile.feature_level = FEATURE_LEVEL;
        async { Ok(Arc::new(Self(Server::start(platform, cluster, Config::default()).await?))) }
            .boxed()
    }

    fn cluster(&self) -> &Arc<Cluster> {
        self.0.cluster()
    }

    fn write(servers: &dyn Service, number: u64) -> BoxFuture<'_, Result<Mark, Error>> {
        let task = json!({"Name": "main", "Driver": "raw_exec", "Config": {"command": "true"}});
        let group = json!({"Name": "main", "Tasks": [task]});
        let job = json!({"ID": number.to_string(), "TaskGroups": [group]});
        let request = RegisterJob {
            namespace: Namespace::default(),
            job: serde_json::from_value(job).unwrap(),
            submission: None,
            // If it were sent twice, the second would be refused, and be taken for a lost write.
            check_index: Some(0),
            preserve_counts: false,
            preserve_resources: false,
            eval_priority: None,
        };
        async move { Ok(servers.ask(request).await?.job_modify_index) }.boxed()
    }

    fn read(servers: &dyn Service) -> BoxFuture<'_, Result<Mark, Error>> {
        let request = ListJobs { scope: Scope::All, prefix: "none".into(), with_meta: false };
        let call = servers.call(Call::new(request, Default::default()));
        async move { Ok(call.await?.meta.unwrap().index) }.boxed()
    }

    fn contents(&self) -> Vec<(u64, Mark)> {
        let state = self.0.state();
        state.jobs().map(|job| (job.key.id.as_str().parse().unwrap(), job.current.index)).collect()
    }
}

#[test]
fn no_acknowledged_job_is_lost_and_no_read_is_stale() {
    survive_faults::<Real>(0..4);
}
