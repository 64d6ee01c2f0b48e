//! What the fuzz targets share. Any input may be refused; none may panic, hang or fill the memory.

use waggon_spec::Source;
use waggon_spec::job::{Options, parse};

/// Takes a text as far as `job validate` does, and renders every message.
pub fn read_job(text: &str, options: &Options<'_>) {
    let checked = parse(&Source::new("job", text), options).and_then(|parsed| {
        std::hint::black_box(parsed.draft.padded());
        Ok([parsed.validate()?.warnings, parsed.warnings].concat())
    });
    for diagnostic in checked.unwrap_or_else(|errors| errors.0) {
        assert!(!diagnostic.to_string().is_empty());
    }
}
