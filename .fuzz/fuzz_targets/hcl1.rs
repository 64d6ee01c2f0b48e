//! Jobs in HCL1.

#![no_main]

use waggon_spec::job::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    waggon_fuzz::read_job(text, &Options { force_hcl1: true, ..Options::default() });
});
