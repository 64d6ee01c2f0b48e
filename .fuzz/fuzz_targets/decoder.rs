//! Drives the entry of `waggon-fuzz` that `FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<waggon_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    waggon_fuzz::target(&name).expect("FUZZ_TARGET names an entry in crates/fuzz/src/lib.rs")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
