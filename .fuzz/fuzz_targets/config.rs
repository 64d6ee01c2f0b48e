//! Agent configuration, merged with itself.

#![no_main]

use waggon_spec::{Source, agent};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let file = Source::new("config", text);
    if let Err(errors) = agent::load(&[file.clone(), file]).and_then(|loaded| loaded.check(false)) {
        assert!(!errors.to_string().is_empty());
    }
});
