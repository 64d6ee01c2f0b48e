//! An agent's figures, under Nomad's names where they mean the same.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waggon_model::Namespace;

use crate::{Capability, Grants, Need, Served, request};

/// Reads the metrics of the agent that is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetMetrics {
    /// Refused unless the agent's `telemetry` block allows it.
    pub for_prometheus: bool,
}

// The handler checks the token itself, so that a client gives its own figures with no server.
request!(GetMetrics -> Metrics, |_| Served::Agent, Need::Nothing);

/// The labels of a sample, by name.
pub type Labels = BTreeMap<String, String>;

/// The present value of one metric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Sample {
    /// The name, with dots, as in `nomad.client.uptime`.
    pub name: String,
    pub value: f64,
    pub labels: Labels,
}

/// All samples of an agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    pub gauges: Vec<Sample>,
    /// Each only grows, for as long as its labels exist.
    pub counters: Vec<Sample>,
}

/// Makes labels from pairs of name and value.
pub fn labels<const N: usize>(all: [(&str, &dyn ToString); N]) -> Labels {
    all.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect()
}

fn samples<'a, const N: usize>(
    family: &'a str,
    labels: &'a Labels,
    values: [(&'a str, f64); N],
) -> impl Iterator<Item = Sample> + 'a {
    values.into_iter().map(move |(name, value)| Sample {
        name: format!("{family}.{name}"),
        value,
        labels: labels.clone(),
    })
}

impl Metrics {
    /// Leaves out the samples of jobs that the caller may not read, each of which has a namespace,
    /// and those of CSI plugins unless the caller may list them.
    pub fn keep_readable(&mut self, grants: &Grants) {
        let is_readable = |sample: &Sample| {
            let namespace = sample.labels.get("namespace").map(Namespace::new);
            namespace.is_none_or(|namespace| grants.allows(&namespace, Capability::ReadJob))
                && (!sample.labels.contains_key("plugin") || grants.lists_plugins())
        };
        self.gauges.retain(is_readable);
        self.counters.retain(is_readable);
    }

    /// Adds gauges whose names start with `family`.
    pub fn gauge<const N: usize>(
        &mut self,
        family: &str,
        labels: &Labels,
        values: [(&str, f64); N],
    ) {
        self.gauges.extend(samples(family, labels, values));
    }

    /// Adds counters whose names start with `family`.
    pub fn count<const N: usize>(
        &mut self,
        family: &str,
        labels: &Labels,
        values: [(&str, f64); N],
    ) {
        self.counters.extend(samples(family, labels, values));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_is_left_the_agents_figures_and_those_of_jobs_that_it_may_read() {
        let mut metrics = Metrics::default();
        for of in [labels([]), labels([("namespace", &"a")]), labels([("namespace", &"b")])] {
            metrics.gauge("x", &of, [("y", 1.0)]);
            metrics.count("x", &of, [("z", 1.0)]);
        }
        let mut reader = Grants::default();
        reader.rules.namespaces.insert("a".into(), [Capability::ReadJob].into());
        for (grants, left) in [(Grants::everything(), 3), (reader, 2), (Grants::default(), 1)] {
            metrics.keep_readable(&grants);
            assert_eq!((metrics.gauges.len(), metrics.counters.len()), (left, left));
        }
    }
}
