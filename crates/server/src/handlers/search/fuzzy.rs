//! Finds things by a part of their name, in any letter case.
//!
//! Nomad looks at the first few objects of each kind and misses the rest. This looks at all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waggon_model::job::Job;
use waggon_model::{IdPrefix, JobKey};
use waggon_protocol::search::{FuzzyMatch, FuzzyMatches, FuzzySearch, Search, SearchContext};
use waggon_protocol::{Allowed, Answer, Capability, Error, Grants, Options, Payload};
use waggon_state::State;

use super::{
    MOST_MATCHES, contexts, find, is_left_out, known_csi_volumes, known_host_volumes, known_jobs,
};
use crate::Server;
use crate::server::lanes::{answer_in, is_remote};
use crate::store::Subject;

/// The text is read again for every name. No ID, name or path is longer.
const LONGEST_TEXT: usize = 1024;

/// The best matches of each kind. An earlier place in the name is better, and then a shorter name.
struct BestMatches {
    text: String,
    most: usize,
    kinds: BTreeMap<&'static str, BTreeSet<(usize, usize, FuzzyMatch)>>,
    is_truncated: bool,
}

impl BestMatches {
    fn offer(&mut self, kind: &'static str, name: &str, scope: &[&dyn ToString]) {
        let Some(place) = name.to_lowercase().find(&self.text) else { return };
        let scope = scope.iter().map(|part| part.to_string()).collect();
        let best = self.kinds.entry(kind).or_default();
        best.insert((place, name.len(), FuzzyMatch { name: name.to_owned(), scope }));
        if best.len() > self.most {
            self.is_truncated |= best.pop_last().is_some();
        }
    }

    fn offer_parts(&mut self, JobKey { namespace, id }: &JobKey, job: &Job) {
        for group in &job.groups {
            self.offer("groups", group.name.as_str(), &[namespace, id]);
            let in_group: [&dyn ToString; 3] = [namespace, id, &group.name];
            group
                .services
                .iter()
                .for_each(|service| self.offer("services", &service.name, &in_group));
            for task in &group.tasks {
                self.offer("tasks", task.name.as_str(), &in_group);
                let in_task: [&dyn ToString; 4] = [namespace, id, &group.name, &task.name];
                task.services
                    .iter()
                    .for_each(|service| self.offer("services", &service.name, &in_task));
                for (kind, key) in
                    [("images", "image"), ("commands", "command"), ("classes", "class")]
                {
                    let value = task.config.get(key).and_then(|value| value.as_str());
                    value.into_iter().for_each(|value| self.offer(kind, value, &in_task));
                }
            }
        }
    }

    fn search(&mut self, state: &State, request: &Search, grants: &Grants, context: SearchContext) {
        let (scope, kind, all) = (&request.scope, context.as_str(), IdPrefix::default());
        let may_read = |job: &JobKey| scope.shows(grants, Capability::ReadJob, &job.namespace);
        match context {
            SearchContext::Jobs => {
                for record in known_jobs(state, scope, grants, "") {
                    let (key, Some(job)) = (&record.key, state.revision(record.current.revision))
                    else {
                        continue;
                    };
                    self.offer(kind, job.name.as_ref(), &[&key.namespace, &key.id]);
                    if may_read(key) {
                        self.offer_parts(key, job);
                    }
                }
            }
            SearchContext::Nodes => state
                .nodes(&all)
                .for_each(|node| self.offer(kind, &node.info.name, &[&node.info.id])),
            SearchContext::Allocs => {
                for alloc in state.allocs(&all).filter(|alloc| may_read(&alloc.job)) {
                    self.offer(kind, &alloc.name(), &[&alloc.job.namespace, &alloc.id]);
                }
            }
            SearchContext::Variables => {
                for key in crate::handlers::variables::visible(state, scope, "", grants)
                    .map(|variable| &variable.key)
                {
                    self.offer(kind, &key.path, &[&key.namespace, &key.path]);
                }
            }
            SearchContext::Namespaces => {
                let names = state
                    .namespaces()
                    .into_iter()
                    .map(|spec| &spec.name)
                    .filter(|name| grants.knows(name));
                names.for_each(|name| self.offer(kind, name.as_str(), &[]));
            }
            SearchContext::NodePools => {
                let names = state.pools().map(|pool| &pool.name);
                let names = names
                    .filter(|name| grants.allows_pool(name, waggon_protocol::PoolAccess::Read));
                names.for_each(|name| self.offer(kind, name, &[]));
            }
            SearchContext::Plugins => state.plugin_ids().for_each(|id| self.offer(kind, id, &[])),
            SearchContext::Volumes => {
                for key in known_csi_volumes(state, scope, grants).map(|volume| &volume.spec.key) {
                    self.offer(kind, &key.id, &[&key.namespace, &key.id]);
                }
            }
            SearchContext::HostVolumes => {
                for volume in known_host_volumes(state, scope, grants) {
                    self.offer(kind, &volume.spec.name, &[&volume.key.namespace, &volume.key.id]);
                }
            }
            // These have only an ID, of which the start must match.
            _ => {
                let found = find(state, request, grants, context);
                self.is_truncated |= found.len() > MOST_MATCHES;
                found.iter().take(MOST_MATCHES).for_each(|id| self.offer(kind, id, &[]));
            }
        }
    }
}

pub(super) async fn search(
    server: Arc<Server>,
    asked: Allowed<FuzzySearch>,
) -> Result<Answer, Error> {
    let Allowed { request: FuzzySearch(request), options, grants, caller, .. } = asked;
    let off = || Error::invalid("fuzzy search is switched off by server.search.fuzzy_enabled");
    let limits = server.config.fuzzy_search.ok_or_else(off)?;
    if request.text.len() > LONGEST_TEXT {
        let bytes = request.text.len();
        let message = format!("the text has {bytes} bytes, and the limit is {LONGEST_TEXT}");
        return Err(Error::invalid(message));
    }
    if request.text.chars().count() < limits.shortest_text {
        let least = limits.shortest_text;
        return Err(Error::invalid(format!("a fuzzy search needs at least {least} characters")));
    }
    let contexts = contexts(&request, &grants)?;
    let state = server
        .state_for(&Subject::Everything, &Options { min_index: 0, ..options.clone() })
        .await?;
    let meta = Some(server.cluster.meta(state.index()));
    let searching = Box::new(move || {
        let mut reply = FuzzyMatches { index: state.index(), ..FuzzyMatches::default() };
        for context in contexts {
            let (text, most) = (request.text.to_lowercase(), limits.most_matches);
            let mut best = BestMatches { text, most, kinds: BTreeMap::new(), is_truncated: false };
            best.search(&state, &request, &grants, context);
            if is_left_out(&request, context, !best.kinds.is_empty()) {
                continue;
            }
            reply.truncations.insert(context, best.is_truncated);
            for (kind, found) in best.kinds {
                reply.matches.insert(kind.into(), found.into_iter().map(|found| found.2).collect());
            }
        }
        Ok(Payload::new(reply))
    });
    let answer = answer_in(&server.lanes.scans, &options, is_remote(&caller), searching).await?;
    Ok(Answer { meta, ..answer })
}
