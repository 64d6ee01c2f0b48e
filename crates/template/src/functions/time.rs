//! Go's time layouts, which spell each field as it is on `Mon Jan 2 15:04:05 MST 2006`.

/// Each with its `strftime` form in UTC. Where one starts another, the longer comes first.
#[rustfmt::skip]
const FIELDS: [(&str, &str); 35] = [
    ("January", "%B"), ("Jan", "%b"), ("Monday", "%A"), ("Mon", "%a"), ("MST", "UTC"), ("2006", "%Y"), ("_2006", "_%Y"),
    ("Z07:00", "Z"), ("Z0700", "Z"), ("Z07", "Z"), ("-07:00", "+00:00"), ("-0700", "+0000"), ("-07", "+00"),
    (".000000000", ".%9f"), (".000000", ".%6f"), (".000", ".%3f"), (".999999999", "%.f"), (".999999", ".%6f"), (".999", ".%3f"),
    ("002", "%j"), ("01", "%m"), ("02", "%d"), ("03", "%I"), ("04", "%M"), ("05", "%S"), ("06", "%y"), ("15", "%H"),
    ("_2", "%e"), ("1", "%-m"), ("2", "%-d"), ("3", "%-I"), ("4", "%-M"), ("5", "%-S"), ("PM", "%p"), ("pm", "%P"),
];

pub(super) fn format(time: jiff::Timestamp, mut layout: &str) -> String {
    let mut shown = String::new();
    while let Some(first) = layout.chars().next() {
        match FIELDS.iter().find(|(field, _)| layout.starts_with(field)) {
            Some((field, form)) => {
                shown += &time.strftime(form).to_string();
                layout = &layout[field.len()..];
            }
            None => {
                shown.push(first);
                layout = &layout[first.len_utf8()..];
            }
        }
    }
    shown
}
