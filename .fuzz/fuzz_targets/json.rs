//! Jobs in JSON.

#![no_main]

use waggon_spec::job::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if text.starts_with('{') {
        waggon_fuzz::read_job(text, &Options::default());
    }
});
