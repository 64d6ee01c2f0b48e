//! What people write: jobs, configurations, policies, filters and templates.

use std::hint::black_box;
use std::sync::Arc;

use serde_json::{Value, json};
use waggon_model::filter::Filter;
use waggon_model::version::{Requirement, Scheme, Version};
use waggon_model::{Duration, IdPrefix, interpolation};
use waggon_spec::job::{Options, parse};
use waggon_spec::{Diagnostics, Source, access, agent, format, pool, variable, volume};
use waggon_template::sockaddr::{self, InterfaceAddress};
use waggon_template::{Host, Query, STACK_BYTES, Template};

/// Renders the messages too.
fn is_accepted<T>(outcome: Result<T, Diagnostics>) -> bool {
    outcome.inspect_err(|errors| assert!(!errors.to_string().is_empty())).is_ok()
}

/// Reads a job in HCL or JSON, as far as `job validate` takes it.
pub(crate) fn job(text: &str, force_hcl1: bool) -> bool {
    let options = Options { force_hcl1, ..Options::default() };
    is_accepted(parse(&Source::new("job", text), &options).and_then(|parsed| {
        black_box(parsed.draft.padded());
        let warnings = [parsed.validate()?.warnings, parsed.warnings].concat();
        warnings.iter().for_each(|warning| assert!(!warning.to_string().is_empty()));
        Ok(())
    }))
}

/// What `fmt` gives is HCL2 again, and a second run changes nothing.
pub(crate) fn layout(text: &str) -> bool {
    is_accepted(format(&Source::new("file", text)).inspect(|once| {
        assert_eq!(format(&Source::new("file", once)).as_ref(), Ok(once));
    }))
}

/// Reads a configuration, and merges it with itself.
pub(crate) fn config(text: &str) -> bool {
    let file = Source::new("config", text);
    is_accepted(
        agent::load(&[file.clone(), file], &["raw_exec"]).and_then(|loaded| loaded.check(false)),
    )
}

pub(crate) fn small_file(text: &str) -> bool {
    let file = Source::new("file", text);
    is_accepted(access::parse_rules(&file))
        | is_accepted(access::parse_namespace(&file))
        | is_accepted(access::parse_quota(&file))
        | is_accepted(pool::parse(&file))
        | is_accepted(variable::parse(&file))
}

pub(crate) fn volume_file(text: &str) -> bool {
    is_accepted(volume::parse(&Source::new("volume", text)))
}

pub(crate) fn filter(text: &str) -> bool {
    let object = json!({"Name": "web", "Count": 2, "Up": true, "Next": null, "Tags": ["a", "b"],
        "Meta": {"rack": "r7"}, "Groups": [{"Name": "main", "Tasks": ["one"]}]});
    text.parse::<Filter>().and_then(|filter| filter.matches(&object)).is_ok()
}

pub(crate) fn resolv_conf(text: &str) -> bool {
    !waggon_drivers::Dns::parse(text).servers.is_empty()
}

/// A duration, an id, a version, a range of versions, a list of cores, or text with references.
pub(crate) fn scalar(text: &str) -> bool {
    let version = Version::parse(text).or(Version::parse("1.2.3-rc.1")).unwrap();
    let admits = |scheme| {
        Requirement::parse(text, scheme).map(|requirement| requirement.admits(&version)).is_ok()
    };
    text.parse::<Duration>().map(|duration| duration.to_string()).is_ok()
        | text.parse::<IdPrefix>().is_ok()
        | admits(Scheme::Loose)
        | admits(Scheme::Semver)
        | !waggon_drivers::parse_cpu_list(text).is_empty()
        | (interpolation::resolve(text, &|name| Some(name.to_owned())) != text)
}

fn interfaces() -> Vec<InterfaceAddress> {
    let on_eth0 = |address: &str| {
        let (name, address, flags) = ("eth0".into(), address.parse().unwrap(), vec!["up".into()]);
        InterfaceAddress { name, address, flags, has_default_route: true }
    };
    ["10.0.0.5/24", "fd00::5/64"].map(on_eth0).into()
}

struct Fixed;

impl Host for Fixed {
    fn env(&self, name: &str) -> Option<String> {
        Some(name.to_lowercase())
    }

    fn file(&self, path: &str) -> Result<Vec<u8>, String> {
        Ok(path.into())
    }

    fn interfaces(&self) -> Result<Vec<InterfaceAddress>, String> {
        Ok(interfaces())
    }

    fn now(&self) -> jiff::Timestamp {
        jiff::Timestamp::UNIX_EPOCH
    }

    fn zone(&self, _name: &str) -> Result<Option<jiff::tz::TimeZone>, String> {
        Ok(None)
    }

    /// Any other query gets an answer of the wrong shape, as from a server that is not what it seems.
    fn data(&self, query: &Query) -> Result<Arc<Value>, String> {
        Ok(Arc::new(match query.to_string().starts_with("nomad.service") {
            true => json!([{"ID": "1", "ServiceName": "web", "Address": "10.0.0.5", "Port": 80,
                "Tags": ["a"], "Health": "passing", "Datacenter": "dc1"}]),
            false => json!({"Namespace": "default", "Path": "p", "Items": {"word": "one"}}),
        }))
    }

    fn missing(&self, query: &Query) -> String {
        query.to_string()
    }
}

pub(crate) fn template(text: &str) -> bool {
    let Ok(template) = Template::parse(text, &Default::default()) else { return false };
    let render = move || template.render(Arc::new(Fixed)).is_ok();
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(render).unwrap().join().unwrap()
}

pub(crate) fn address_template(text: &str) -> bool {
    sockaddr::render(text, &interfaces()).is_ok()
}
