//! Properties of jobs that set every key there is.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::interpolation::{Interpolate, Phase};

/// The only strings that the pass leaves alone. A string of a new key must resolve, or be added here.
const LITERAL: &[&str] = &[
    "Action.Name",
    "Check.TaskName",
    "Group.Name",
    "Job.ConsulNamespace",
    "Job.DispatchIdempotencyToken",
    "Job.ID",
    "Job.Name",
    "Job.Namespace",
    "Job.ParentID",
    "Job.Payload",
    "Job.Region",
    "Job.VaultNamespace",
    "MultiregionRegion.Name",
    "Periodic.Spec",
    "Periodic.Specs",
    "Periodic.TimeZone",
    "Scaling.Target",
    "Secret.Name",
    "Service.Namespace",
    "Service.TaskName",
    "Task.Name",
    "Template.EmbeddedTmpl",
    "Template.LeftDelim",
    "Template.RightDelim",
];

/// A value that sets everything below it. Each string holds `text` and the name of its key.
fn filled(kind: Kind, name: &str, text: &str) -> Value {
    match kind {
        Kind::Text => format!("{text}<{name}>").into(),
        Kind::Bool => true.into(),
        Kind::Int { .. } | Kind::Float | Kind::Duration => 1.into(),
        Kind::Word(words) => words[0].into(),
        Kind::List(kind) => vec![filled(*kind, name, text)].into(),
        Kind::Map(kind) => Value::from_iter([("key", filled(*kind, name, text))]),
        Kind::FreeForm => filled(Kind::Map(&Kind::List(&Kind::Map(&Kind::Text))), name, text),
        Kind::Block(block) => {
            let keys = block.keys.iter().filter(|key| key.stored);
            keys.map(|key| {
                (key.json, filled(key.kind, &format!("{}.{}", block.name, key.json), text))
            })
            .collect()
        }
    }
}

fn full_job(text: &str) -> Job {
    serde_json::from_value(filled(Kind::Block(Job::SCHEMA), "", text)).unwrap()
}

fn keys_holding(text: &str, job: &Job) -> BTreeSet<String> {
    let json = serde_json::to_string(job).unwrap();
    json.split(&format!("{text}<"))
        .skip(1)
        .map(|rest| rest.split('>').next().unwrap().to_owned())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_reference_resolves_in_every_string_but_the_literal_ones(
        before in "[a-zé {}]{0,5}",
        name in "(NOMAD_|attr\\.|meta\\.)[a-z][a-z_.-]{0,8}",
        value in "=[a-z0-9]{1,5}",
    ) {
        let written = format!("{before}${{{name}}}");
        let stored = full_job(&written);
        let mut placed = stored.clone();
        placed.interpolate(Phase::Placement, &|asked| (asked == name).then(|| value.clone()));

        let literal: BTreeSet<_> = LITERAL.iter().map(|&key| key.to_owned()).collect();
        prop_assert_eq!(&keys_holding(&written, &placed), &literal);
        prop_assert_eq!(keys_holding(&format!("{before}{value}"), &placed), &keys_holding(&written, &stored) - &literal);
    }
}

#[test]
fn a_job_is_stored_as_written() {
    let job = full_job("${NOMAD_JOB_NAME}");
    let mut bytes = Vec::new();
    job.serialize(
        &mut rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable(),
    )
    .unwrap();
    let read =
        Job::deserialize(&mut rmp_serde::Deserializer::from_read_ref(&bytes).with_human_readable());
    assert_eq!(read.unwrap(), job);

    let mut completed = JobDraft::from(&job).with_defaults(&mut Problems::default()).unwrap();
    completed.parent_id = job.parent_id.clone();
    assert_eq!(
        keys_holding("${NOMAD_JOB_NAME}", &completed),
        keys_holding("${NOMAD_JOB_NAME}", &job)
            .into_iter()
            .filter(|key| key != "Volume.Name")
            .collect()
    );
}
