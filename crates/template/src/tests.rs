use std::sync::Arc;

use serde_json::{Value as Json, json};

use crate::sockaddr::InterfaceAddress;
use crate::*;

struct Fixed;

impl Host for Fixed {
    fn env(&self, name: &str) -> Option<String> {
        (name == "NOMAD_DC").then(|| "dc1".to_owned())
    }

    fn file(&self, path: &str) -> Result<String, String> {
        Err(format!("no file {path}"))
    }

    fn interfaces(&self) -> Result<Vec<InterfaceAddress>, String> {
        let (address, flags) = ("10.0.0.5/24".parse().unwrap(), vec!["up".into()]);
        Ok(vec![InterfaceAddress { name: "eth0".into(), address, flags, has_default_route: true }])
    }

    fn now(&self) -> jiff::Timestamp {
        "2024-03-09T14:05:07.25Z".parse().unwrap()
    }

    fn data(&self, query: &Query) -> Result<Arc<Json>, String> {
        let instance = |port: u16, tags: &[&str], health: &str| {
            json!({"ID": port.to_string(), "ServiceName": "web", "Address": "10.0.0.5", "Port": port,
                "Tags": tags, "Health": health, "Datacenter": "dc1"})
        };
        let variable = |path: &str, items: Json| json!({"Namespace": "default", "Path": path, "ModifyIndex": 7, "CreateTime": 1_500_000_000, "Items": items});
        Ok(Arc::new(match query.to_string().as_str() {
            "nomad.service(web)" => {
                json!([
                    instance(20001, &["v1.2", "a"], "passing"),
                    instance(20002, &["a"], "critical")
                ])
            }
            "nomad.services()" => json!([{"Services": [{"ServiceName": "web", "Tags": ["a"]}]}]),
            "nomad.var.block(app)" => variable("app", json!({"b": "2", "a": "1", "Keys": "own"})),
            "nomad.var.block(db@prod.eu)" => variable("db", json!({"a": "far", "b": ""})),
            "kv.block(a/b)" => json!([{"Key": "a/b", "Value": "dGVhbA=="}]),
            "kv.list(a/)" => ["a/", "a/b", "a/c/d"]
                .map(|key| json!({"Key": key, "Value": "dGVhbA=="}))
                .into_iter()
                .collect(),
            "health.service(web)" | "health.service(web@dc1)" => {
                let entry = |port: u16, tags: &[&str], health: &str| {
                    json!({"Node": {"Address": "10.0.0.5"}, "Checks": [{"Status": health}],
                        "Service": {"ID": port.to_string(), "Service": "web", "Port": port, "Tags": tags}})
                };
                json!([entry(20001, &["v1.2", "a"], "passing"), entry(20002, &["a"], "critical")])
            }
            "catalog.services()" => json!({"web": ["a"]}),
            "nomad.var.list(ap)" => json!([variable("app", Json::Null)]),
            _ => Json::Null,
        }))
    }

    fn missing(&self, query: &Query) -> String {
        format!("waits for {query}")
    }
}

fn render(text: &'static str) -> String {
    let work = move || {
        let options = Options { denied: &["sprig_b32d*".to_owned()], ..Options::default() };
        let rendered = Template::parse(text, &options).and_then(|it| it.render(Arc::new(Fixed)));
        rendered.unwrap_or_else(|error| error.to_string())
    };
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).unwrap().join().unwrap()
}

/// Each line is a template, ` => `, and what Nomad 1.6.3 rendered from it, as a JSON string.
#[test]
fn functions_give_what_nomads_give() {
    let wrong = include_str!("../fixtures/functions.txt").lines().filter_map(|line| {
        let (text, expected) = line.rsplit_once(" => ").unwrap();
        let (expected, found) = (serde_json::from_str::<String>(expected).unwrap(), render(text));
        (found != expected).then(|| format!("{text}\n  gave {found:?}\n  not  {expected:?}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn the_host_gives_addresses_and_the_time() {
    assert_eq!(
        render(r#"{{ sockaddr "GetInterfaceIP \"eth0\"" }} {{ timestamp }}"#),
        "10.0.0.5 2024-03-09T14:05:07Z"
    );
    assert_eq!(
        render(r#"{{ timestamp "Mon Jan _2 3:04PM .000 -0700 06" }}"#),
        "Sat Mar  9 2:05PM .250 +0000 24"
    );
}

#[test]
fn an_error_gives_its_line_and_its_cause() {
    for (text, expected) in [
        ("a\n{{ if false }}{{ nosuch 1 }}{{ end }}", "line 2: function \"nosuch\" not defined"),
        ("\n\n{{ divide 0 1 }}", "line 3: error calling divide: division by zero"),
        (
            "{{ range loop 2 }}\n{{ toUpper . }}{{ end }}",
            "line 2: error calling toUpper: argument 1 must be a string",
        ),
        ("\n{{ env }}", "line 2: error calling env: it takes 1 arguments, not 0"),
        ("\n{{ if }}", "line 2: "),
        ("{{ sprig_b32dec `` }}", "line 1: function \"sprig_b32dec\" is disabled"),
        ("{{ caRoots }}", "line 1: error calling caRoots: waggon does not support"),
        ("{{ key `a` }}", "line 1: error calling key: waits for kv.block(a)"),
        ("{{ nomadVar `x` }}", "line 1: error calling nomadVar: waits for nomad.var.block(x)"),
        ("{{ nomadVarListSafe `x` }}", "line 1: error calling nomadVarListSafe: waits for"),
        ("{{ service `web|well` }}", "line 1: error calling service: \"well\" is none of"),
        ("{{ (`text`).Value }}", "line 1: can't evaluate field Value"),
    ] {
        let error = render(text);
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_template_cannot_exhaust_the_agent() {
    for (text, expected) in [
        ("{{ $s := `x` }}{{ range loop 99 }}{{ $s = print $s $s }}{{ end }}", "larger than"),
        ("{{ $l := 1 }}{{ range loop 999 }}{{ $l = sprig_list $l }}{{ end }}", "nested more than"),
        ("{{ loop 9999999999 }}", "larger than"),
        ("{{ $s := sprig_repeat 9000000 `x` }}{{ $s }}{{ $s }}", "the output is larger than"),
        ("{{ range loop 999 }}{{ $s := sprig_repeat 9000000 `x` }}{{ end }}", "too many steps"),
        (
            "{{ define `a` }}{{ executeTemplate `a` }}{{ end }}{{ template `a` }}",
            "nested more than",
        ),
    ] {
        let error = render(text);
        assert!(error.contains(expected), "{text}: {error:.200}");
    }
}

/// Nomad refuses the last four for lists of strings, which is what nearly every list is.
#[test]
fn membership_works_on_any_list() {
    let text = r#"{{ $l := split "," "a,b" }}{{ $m := split "," "b,c" }}{{ in $l "a" }} {{ contains "c" $l }}
        {{- " " }}{{ containsAll $l $l }} {{ containsAny $m $l }} {{ containsNone $l $l }} {{ containsNotAll $m $l }}"#;
    assert_eq!(render(text), "true false true true false true");
}

#[test]
fn services_are_picked_by_tag_and_by_health() {
    for (text, expected) in [
        ("{{ range nomadService `web` }}{{ .Port }}{{ .Tags }}{{ end }}", "20001[a v1.2]20002[a]"),
        ("{{ range nomadService `v1.2.web` }}{{ add .Port 1 }}{{ end }}", "20002"),
        ("{{ len (nomadService 1 `key` `web`) }} {{ len (nomadService `none`) }}", "1 0"),
        ("{{ range nomadServices }}{{ .Name }}{{ .Tags }}{{ end }}", "web[a]"),
        ("{{ range service `a.web` }}{{ .Address }}:{{ .Port }}{{ end }}", "10.0.0.5:20001"),
        ("{{ len (service `web|any`) }}{{ len (service `web` `critical`) }}", "21"),
        ("{{ len (service `web@dc1`) }}{{ len (service `web@dc2`) }}", "10"),
        (
            "{{ range $t, $s := nomadService `web` | byTag }}{{ $t }}={{ len $s }} {{ end }}",
            "a=2 v1.2=1 ",
        ),
    ] {
        assert_eq!(render(text), expected, "{text}");
    }
}

#[test]
fn a_variable_is_a_map_of_text_and_has_nomads_fields_too() {
    for (text, expected) in [
        (
            "{{ with nomadVar `app` }}{{ .a }}{{ .b.Value }}{{ .a.Key }}{{ .Keys }}{{ end }}",
            "12aown",
        ),
        (
            "{{ with nomadVar `db@prod.eu` }}{{ .Keys }}{{ .b.Key }}{{ toJSON . }}{{ end }}",
            r#"[a b]b{"a":"far","b":""}"#,
        ),
        ("{{ range (nomadVar `db@prod.eu`).Tuples }}{{ .K }}={{ .V }};{{ end }}", "a=far;b=;"),
        ("{{ $v := nomadVar `app` }}{{ $v.Metadata.Path }} {{ $v.a.Parent.Items.b }}", "app 2"),
        ("{{ (nomadVar `app`).Metadata.CreateTime }}", "1970-01-01 00:00:01.5 +0000 UTC"),
        (
            "{{ range nomadVarList `ap` }}{{ . }}{{ .ModifyIndex }}{{ (nomadVar .Path).a }}{{ end }}",
            "app71",
        ),
        (
            "{{ nomadVarExists `app` }} {{ nomadVarExists `x` }} {{ nomadVarList `x` }}",
            "true false []",
        ),
        ("{{ range ls `a` }}{{ .Key }}{{ end }} {{ (tree `/a/` | explode).c.d }}", "b teal"),
        ("{{ key `a/b` }} {{ keyOrDefault `x` `small` }} {{ keyExists `x` }}", "teal small false"),
    ] {
        assert_eq!(render(text), expected, "{text}");
    }
}
