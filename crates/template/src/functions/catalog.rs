//! The functions that read services. Tags and `nomadService`'s choice are applied here, so
//! all readers of one service share one query.

use serde_json::{Value as Json, json};
use waggon_model::{Region, rendezvous};

use super::*;
use crate::{Query, Whereabouts};

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("nomadService", 1..=3, nomad_service),
    ("nomadServices", 0..=1, |c| services(c, in_region(c.optional_text(0)?.trim_start_matches('@')))),
    ("byTag", 1..=1, by_tag),
];

fn in_region(region: &str) -> Whereabouts {
    Whereabouts { namespace: None, region: (!region.is_empty()).then(|| Region::new(region)) }
}

/// `TAG.NAME@PLACE`, in which only the name is needed.
pub(super) struct Selector<'a> {
    pub tag: Option<&'a str>,
    pub name: &'a str,
    pub place: &'a str,
}

impl<'a> Selector<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self, String> {
        let (rest, place) = text.trim().rsplit_once('@').unwrap_or((text.trim(), ""));
        let (tag, name) =
            rest.rsplit_once('.').map_or((None, rest), |(tag, name)| (Some(tag), name));
        match name {
            "" => Err(format!("{text:?} names no service")),
            _ => Ok(Self { tag, name, place }),
        }
    }

    fn instances(&self, call: &Call<'_>, place: Whereabouts) -> Result<Vec<Json>, String> {
        let all = call.run.host.data(&Query::Instances { name: self.name.to_owned(), place })?;
        let has_tag =
            |it: &&Json| self.tag.is_none_or(|tag| items(&it["Tags"]).any(|own| own == tag));
        Ok(items(&all).filter(has_tag).cloned().collect())
    }
}

fn nomad_service(call: &Call<'_>) -> Outcome {
    let selector = Selector::parse(call.text(call.arguments.len() - 1)?)?;
    let mut found = selector.instances(call, in_region(selector.place))?;
    match call.arguments.len() {
        1 => {}
        3 => {
            found = rendezvous(found, call.count(0)?, call.text(1)?, |it| string(&it["ID"]).into())
        }
        _ => return Err("it takes a name, or a count, a key and a name".into()),
    }
    list(found.iter().map(|it| {
        from_data(&json!({
            "ID": it["ID"], "Name": it["ServiceName"], "Node": it["NodeID"], "Address": it["Address"],
            "Port": it["Port"], "Datacenter": it["Datacenter"], "Tags": sorted_tags(it),
            "JobID": it["JobID"], "AllocID": it["AllocID"], "Health": it["Health"], "Meta": it["Meta"],
        }))
    }))
}

pub(super) fn sorted_tags(instance: &Json) -> Vec<&str> {
    let mut tags: Vec<_> = items(&instance["Tags"]).map(string).collect();
    tags.sort_unstable();
    tags
}

fn services(call: &Call<'_>, place: Whereabouts) -> Outcome {
    let listed = call.run.host.data(&Query::Services { place })?;
    let all = items(&listed).flat_map(|namespace| items(&namespace["Services"]));
    list(all.map(|it| from_data(&json!({"Name": it["ServiceName"], "Tags": it["Tags"]}))))
}

fn by_tag(call: &Call<'_>) -> Outcome {
    let mut groups = BTreeMap::<Arc<str>, Vec<Value>>::new();
    for service in call.list(0)? {
        let Some(Value::List(tags)) = service.field("Tags") else {
            return Err(call.wrong(0, "a list of services"));
        };
        for tag in tags.iter() {
            groups.entry(shown(tag).into()).or_default().push(service.clone());
        }
    }
    map(groups.into_iter().map(|(tag, services)| (tag, Value::List(services.into()))).collect())
}
