//! Jobs in HCL2: the parser, the evaluator and the functions.

#![no_main]

use waggon_spec::job::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    waggon_fuzz::read_job(text, &Options::default());
});
