use std::sync::Arc;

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
        ("{{ key `a` }}", "line 1: error calling key: waggon's templates do not read"),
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
