//! Has the linker put the code that an idle agent runs in one place.
//!
//! The kernel maps 64 kB or more around each page that is touched. Scattered, that tenth of the code
//! keeps half of the binary in memory. `bench/idle_code.py` makes the list, and a line that no
//! longer names anything is harmless.

use std::path::Path;
use std::{env, fs, io};

const LIST: &str = "idle-code.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={LIST}");
    let setting = |name| env::var(name).unwrap_or_default();
    if setting("PROFILE") != "release" {
        return Ok(());
    }
    let has_flag = |flag| setting("CARGO_ENCODED_RUSTFLAGS").contains(flag);
    // Not every linker knows `INSERT`. Those that Rust chooses for Linux do.
    let has_own_linker = !setting("RUSTC_LINKER").is_empty()
        || ["-fuse-ld", "--ld-path", "linker="].into_iter().any(has_flag);
    if has_own_linker || !has_flag("symbol-mangling-version=v0") {
        println!(
            "cargo::warning=an idle agent of this build will keep more of its code in memory; \
             to avoid that, use the default linker and -Csymbol-mangling-version=v0"
        );
        return Ok(());
    }
    let list = fs::read_to_string(LIST)?;
    let listed = |kind| String::from_iter(list.lines().map(|name| format!("{kind}.{name}\n")));
    let (code, unlikely, tables) = (listed(".text"), listed(".text.unlikely"), listed(".rodata"));
    // Assembly is in plain `.text`. Nameless constants cannot be told apart, so all are taken.
    let script = format!(
        "SECTIONS {{ .text.idle : {{ *(.text {code} {unlikely}) }} }} INSERT BEFORE .text;
        SECTIONS {{ .rodata.idle : {{ *(.rodata .rodata..L* .rodata.str* .rodata.cst* {tables}) }} }}
        INSERT BEFORE .rodata;"
    );
    let file = Path::new(&setting("OUT_DIR")).join("idle-code.ld");
    fs::write(&file, script)?;
    println!("cargo::rustc-link-arg-bins=-T{}", file.display());
    Ok(())
}
