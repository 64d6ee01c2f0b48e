//! `fmt`: its result is HCL2 again, and a second run changes nothing.

#![no_main]

use waggon_spec::{Source, format};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(once) = format(&Source::new("file", text)) {
        assert_eq!(format(&Source::new("file", &once)).as_ref(), Ok(&once));
    }
});
