//! What a job file means, and what its author is told when it is wrong.

use serde_json::json;
use waggon_model::job::{Job, JobDraft, MemoryMax, Reconcile, RestartMode};
use waggon_model::{CpuMhz, Duration};
use waggon_spec::job::{Options, Syntax, parse};
use waggon_spec::{Diagnostic, Source};

/// The task's body starts on line 5.
fn job(in_task: &str, in_group: &str, in_job: &str) -> String {
    format!(
        "job \"j\" {{\ngroup \"g\" {{\ntask \"t\" {{\ndriver = \"raw_exec\"\n{in_task}\n}}\n{in_group}\n}}\n{in_job}\n}}\n"
    )
}

fn lines(diagnostics: &[Diagnostic]) -> Vec<String> {
    diagnostics.iter().map(Diagnostic::one_line).collect()
}

fn read(text: &str) -> Result<(Job, Vec<String>), Vec<String>> {
    let parsed = parse(&Source::new("j.hcl", text), &Options::default())
        .map_err(|errors| lines(&errors.0))?;
    let valid = parsed.validate().map_err(|errors| lines(&errors.0))?;
    Ok((valid.job, [lines(&parsed.warnings), lines(&valid.warnings)].concat()))
}

#[track_caller]
fn assert_refused(text: &str, phrase: &str) {
    let errors = read(text).map(|_| ()).expect_err(phrase);
    assert!(errors.iter().any(|error| error.contains(phrase)), "{phrase:?} is not in {errors:#?}");
}

#[test]
fn an_error_shows_its_line_and_a_likely_cure() {
    let text = job("resources { memroy = 64 }", "", "");
    let errors = parse(&Source::new("j.hcl", &text), &Options::default()).unwrap_err();
    let expected = [
        r#"error: resources has no key "memroy"; did you mean "memory"?"#,
        " --> j.hcl:5:13",
        "  |",
        "5 | resources { memroy = 64 }",
        "  |             ^^^^^^",
    ];
    assert_eq!(errors.to_string(), expected.join("\n"));
}

#[test]
fn all_errors_come_at_once() {
    let text = job("user = uper(\"x\")\nkill_timeout = \"2d\"", "count = \"many\"", "");
    let places: Vec<_> = read(&text)
        .unwrap_err()
        .iter()
        .map(|error| error.split(": ").next().unwrap().to_owned())
        .collect();
    assert_eq!(places, ["j.hcl:5:8", "j.hcl:6:16", "j.hcl:8:9"]);
}

#[test]
fn validation_points_at_the_value_even_where_it_is_inherited() {
    let text = job(
        "resources { memory = 1 }",
        "restart { mode = \"never\" }",
        "update { auto_promote = true }",
    );
    assert_eq!(
        read(&text).unwrap_err(),
        [
            r#"j.hcl:5:22: group["g"].task["t"].resources.memory: must be at least 10 MiB, not 1 MiB"#,
            r#"j.hcl:7:18: group["g"].restart.mode: "never" is not one of "fail", "delay""#,
            r#"j.hcl:9:25: group["g"].update.auto_promote: needs a canary"#,
        ]
    );
}

#[test]
fn each_rule_names_its_cause() {
    for (in_task, in_group, in_job, phrase) in [
        ("resources {\ncpu = 1\ncores = 1\n}", "", "", "cannot be used with cpu"),
        ("logs { max_files = 30 }", "", "", "the logs may take 300 MiB"),
        ("template {\ndata = \"x\"\ndestination = \"../../x\"\n}", "", "", "leads out of"),
        ("volume_mount { volume = \"v\" }", "", "", "has no volume \"v\""),
        ("constraint { distinct_hosts = true }", "", "", "belongs in a group"),
        ("csi_plugin {\nid = \"a\\nb\"\ntype = \"node\"\n}", "", "", "a control character"),
        ("lifecycle {}", "", "", "hook: is required"),
        ("service { name = \"a_b\" }", "", "", "must suit DNS"),
        ("", "count = -1", "", "count: must not be negative"),
        ("", "task \"t\" {}", "", "another task in the group"),
        ("", "task \"..\" {}", "", "names a directory"),
        ("", "network {\nport \"a\" { static = 70000 }\n}", "", "must be from 0 to 65535"),
        (
            "",
            "network {\nport \"a\" { static = 80 }\nport \"b\" { static = 80 }\n}",
            "",
            "takes 80",
        ),
        (
            "",
            "network {\nport \"http\" {}\n}\nservice { port = \"htp\" }",
            "",
            "did you mean \"http\"",
        ),
        ("", "network { mode = \"brige\" }", "", "is not one of"),
        ("", "restart { attempts = 1000 }", "", "do not fit in an interval"),
        ("", "reschedule { attempts = 3 }", "", "needs unlimited = false"),
        ("", "count = 2", "type = \"system\"", "must be 0 or 1"),
        ("", "update {}", "type = \"batch\"", "cannot have an update block"),
        ("", "", "periodic { cron = \"@daily\" }", "only a batch"),
        ("", "", "constraint {\nattribute = \"a\"\nregexp = \"(\"\n}", "unclosed group"),
        ("", "", "affinity { weight = 0 }", "and not 0"),
    ] {
        assert_refused(&job(in_task, in_group, in_job), phrase);
    }
}

#[test]
fn a_csi_volume_that_its_group_could_never_use_is_refused() {
    let with = |count: u32, access: &str, attachment: &str, more: &str| {
        let modes = format!("access_mode = \"{access}\"\nattachment_mode = \"{attachment}\"");
        let volume =
            format!("volume \"v\" {{\ntype = \"csi\"\nsource = \"s\"\n{modes}\n{more}\n}}");
        job("", &format!("count = {count}\n{volume}"), "")
    };
    let (files, options) = ("file-system", "mount_options { fs_type = \"xfs\" }");
    assert_refused(&with(1, "single-node-writer", "block-device", options), "a block device");
    assert_refused(&with(1, "multi-node-reader-only", files, ""), "read_only: must be true");
    for access in ["single-node-writer", "multi-node-single-writer"] {
        assert_refused(&with(2, access, files, ""), "admits one such allocation");
        read(&with(2, access, files, "per_alloc = true")).unwrap();
    }
    read(&with(2, "multi-node-single-writer", files, "read_only = true")).unwrap();
    read(&with(2, "single-node-multi-writer", files, options)).unwrap();
}

#[test]
fn defaults_follow_the_type_and_blocks_are_handed_down() {
    let text = job(
        "restart { mode = \"delay\" }\nresources { cores = 2 }\nservice {}",
        "restart { delay = \"1s\" }",
        "type = \"batch\"",
    );
    let (job, _) = read(&text).unwrap();
    let (group, task) = (&job.groups[0], &job.groups[0].tasks[0]);
    assert_eq!(
        (task.restart.attempts, task.restart.delay, task.restart.mode),
        (3, Duration::from_secs(1), RestartMode::Delay)
    );
    assert_eq!((group.update.as_ref(), group.reschedule.as_ref().unwrap().attempts), (None, 1));
    assert_eq!((task.resources.cpu, task.services[0].name.as_str()), (CpuMhz(0), "j-g-t"));
}

#[test]
fn newer_syntax_is_kept_and_comes_back() {
    let in_task = "action \"a\" { command = \"ls\" }\nidentity { env = true }\nidentity {\nname = \"x\"\naud = [\"y\"]\n}\n\
                   resources { memory_max = -1 }\nsecret \"s\" {\nprovider = \"nomad\"\npath = \"p\"\nconfig { namespace = \"n\" }\n}";
    let in_group = "disconnect {\nstop_after = \"1m\"\nreconcile = \"keep_original\"\n}";
    let (job, warnings) = read(&job(in_task, in_group, "ui {\nlink { url = \"u\" }\n}")).unwrap();
    assert!(warnings.iter().all(|warning| !warning.contains("HCL1")));
    assert_eq!(job.groups[0].tasks[0].resources.memory_max, MemoryMax::Unlimited);
    let disconnect = job.groups[0].disconnect.as_ref().unwrap();
    assert_eq!(
        (disconnect.stop_on_client_after, disconnect.reconcile),
        (Some(Duration::from_mins(1)), Reconcile::KeepOriginal)
    );
    let shown = serde_json::to_value(&job).unwrap();
    let task = &shown["TaskGroups"][0]["Tasks"][0];
    assert_eq!(
        [
            &task["Actions"][0]["Name"],
            &task["Identities"][0]["Audience"][0],
            &shown["Ui"]["Links"][0]["Url"]
        ],
        ["a", "y", "u"]
    );
    assert_eq!(task["Identity"]["Env"], true);
    assert_eq!(serde_json::from_value::<JobDraft>(shown).unwrap().complete().unwrap().job, job);
}

#[test]
fn a_reference_that_can_never_resolve_is_pointed_out() {
    let env = "env {\nA = \"${NOMAD_PORT_htp} ${NOMAD_PORT_http} ${HOME} ${meta.rack}\"\nB = node.name\n}";
    let (_, warnings) = read(&job(env, "network {\nport \"http\" {}\n}", "")).unwrap();
    assert_eq!(warnings.len(), 2, "{warnings:#?}");
    assert!(
        warnings[0].starts_with("j.hcl:6:5:")
            && warnings[0].ends_with("did you mean \"NOMAD_PORT_http\"?")
    );
    assert!(warnings[1].contains("${node.name} can never resolve"));
}

#[test]
fn hcl1_needs_no_flag_and_the_warning_names_the_line() {
    let text =
        job("env { A = true, B = 0755, C = \"${x:-y}\" }\nconfig { port_map { db = 1 } }", "", "");
    let (job, warnings) = read(&text).unwrap();
    let task = &job.groups[0].tasks[0];
    assert_eq!(json!(task.env), json!({"A": "1", "B": "493", "C": "${x:-y}"}));
    assert_eq!(json!(task.config), json!({"port_map": [{"db": 1}]}));
    assert!(warnings[0].starts_with("j.hcl:5:15: this file is read as HCL1"), "{warnings:?}");
}

#[test]
fn a_file_that_needs_evaluating_is_never_read_as_hcl1() {
    let stray_comma = "env { A = 1, B = 2 }";
    assert_refused(&format!("variable \"v\" {{}}\n{}", job(stray_comma, "", "")), "expected `}`");
    assert_refused(&job(stray_comma, "", "meta { a = \"${upper(\"x\")}\" }"), "expected `}`");
    let with_variable =
        format!("variable \"v\" {{ default = 1 }}\n{}", job("config = { a = var.v }", "", ""));
    assert_eq!(read(&with_variable).unwrap().0.groups[0].tasks[0].config["a"], 1);
}

#[test]
fn json_is_read_as_go_reads_it_and_keeps_its_lines() {
    let text = "\u{feff}{\"job\": {\"id\": \"j\", \"Later\": null, \"Priorty\": 1,\r\n \"taskgroups\": [{\"Name\": \"g\", \"Networks\": null,\n\
                \"Tasks\": [{\"name\": \"t\", \"driver\": \"exec\"}]}]}}";
    assert_eq!(parse(&Source::new("j", text), &Options::default()).unwrap().syntax, Syntax::Json);
    assert_eq!(
        read(text).unwrap().1,
        [r#"j.hcl:1:9: the unknown key "Priorty" is ignored; did you mean "Priority"?"#]
    );
    assert_refused(
        &text.replace("\"exec\"", "7"),
        "j.hcl:3:35: TaskGroups[0].Tasks[0].Driver must be a string, not 7",
    );
}

#[test]
fn without_files_nothing_is_read() {
    for call in [
        "file(\"/etc/hostname\")",
        "fileexists(\"/\")",
        "fileset(\"/\", \"*\")",
        "abspath(\".\")",
        "pathexpand(\"~\")",
    ] {
        assert_refused(&job(&format!("user = {call}"), "", ""), "cannot use the file system");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let value = |expression: &str| job(&format!("user = jsonencode({expression})"), "", "");
    let doubling = |first: &str, next: &str| {
        let locals = (0..100)
            .map(|n| format!("a{} = {}\n", n + 1, next.replace('@', &format!("local.a{n}"))));
        format!("locals {{\na0 = {first}\n{}}}\n{}", locals.collect::<String>(), value("1"))
    };
    for opening in ["[", "(", "{a=", "-", "f(", "\"${", "1?1:", "a[", "a[*]["] {
        assert_refused(&value(&opening.repeat(100_000)), "nested deeper");
    }
    for text in [
        "a {\n".repeat(100_000),
        "{\"a\":".repeat(100_000),
        doubling("1", "[@]"),
        value(&format!("\"{}", "%{if a}".repeat(100_000))),
        value(&format!("yamldecode(\"{}\")", "- ".repeat(100_000))),
    ] {
        assert_refused(&text, "nested deeper");
    }
    for text in [
        doubling("\"x\"", "\"${@}${@}\""),
        doubling("1", "[@, @]"),
        doubling("2", "@ * @"),
        value("setproduct(range(1000), range(1000), range(1000))"),
        value("range(1e9)"),
        value("1e999999999"),
        value("indent(1e12, \"\\n\")"),
        value(
            "try([for a in range(999): [for b in range(999): [for c in range(999): 1 if false]]], 1)",
        ),
        " ".repeat(waggon_spec::limits::MAX_FILE_BYTES + 1),
    ] {
        assert_refused(&text, "limit");
    }
}

#[test]
fn input_just_below_the_depth_limit_fits_the_stack() {
    let depth = waggon_spec::limits::MAX_DEPTH - 5;
    for (opening, closing) in
        [("\"a${", "}\""), ("try(", ")"), ("[for a in [1]: ", "][0]"), ("{a=", "}.a")]
    {
        let text =
            job(&format!("user = {}1{}", opening.repeat(depth), closing.repeat(depth)), "", "");
        assert!(read(&text).unwrap().0.groups[0].tasks[0].user.ends_with('1'));
    }
}

#[test]
fn layout_changes_only_spaces() {
    let messy = "job \"j\"{\r\n\ta=[1,-2 , f( x )[0]]  # one\r\n  longer= {b=1} # two\r\n\r\n t = <<E\r\n  ${ x }\r\nE\r\n}\r\n";
    let tidy = "job \"j\" {\r\n  a      = [1, -2, f(x)[0]] # one\r\n  longer = { b = 1 }        # two\r\n\r\n  t = <<E\r\n  ${ x }\r\nE\r\n}\r\n";
    assert_eq!(waggon_spec::format(&Source::new("j", messy)).unwrap(), tidy);
    assert_eq!(waggon_spec::format(&Source::new("j", tidy)).unwrap(), tidy);
}

#[test]
fn what_nomad_lets_a_task_have_is_not_refused() {
    for text in [
        job("restart {\nattempts = 40\ndelay = \"10s\"\ninterval = \"2m\"\n}", "", ""),
        job("restart { interval = \"1s\" }", "", ""),
        job("restart {\nattempts = 0\nmode = \"delay\"\n}", "", ""),
        job("kill_timeout = \"20m\"", "update {}", "type = \"system\""),
    ] {
        assert_eq!(read(&text).err(), None, "{text}");
    }
}

#[test]
fn a_template_is_parsed_with_its_own_delimiters() {
    let with = |data: &str, more: &str| {
        job(&format!("template {{\ndata = {data:?}\ndestination = \"out\"\n{more}\n}}"), "", "")
    };
    let warnings = |text: String| read(&text).unwrap().1;
    assert_refused(&with("a\n{{ range services }}", ""), "j.hcl:6:8");
    assert_refused(&with(&format!("{{{{ {}1 }}}}", "(".repeat(5000)), ""), "does not parse");
    assert_refused(&with(&"{{ if 1 }}".repeat(5000), ""), "does not parse");
    assert!(
        warnings(with(
            "{{ ${NOMAD_ALLOC_ID} [[ 1 ]]",
            "left_delimiter = \"[[\"\nright_delimiter = \"]]\""
        ))
        .is_empty()
    );
    assert!(warnings(with("${node.class} {{ env \"${meta.name}\" }}", "")).is_empty());
    assert!(
        warnings(with("{{ nosuch }}", ""))[0].contains("line 1: function \"nosuch\" not defined")
    );
}

#[test]
fn a_driver_that_nobody_offers_is_named_with_the_likely_one() {
    let (job, _) = read(&job("", "", "").replace("raw_exec", "dokcer")).unwrap();
    let [problem] = &waggon_spec::job::absent_drivers(&job, &["docker", "exec"], |_| false)[..]
    else {
        panic!()
    };
    assert_eq!(problem.message, "no node has the driver \"dokcer\"; did you mean \"docker\"?");
}
