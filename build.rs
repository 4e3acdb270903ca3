//! Hands `cargo pgrx` the install script: the files `sql/NN_name.sql`, joined in name order.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sql");
    let mut parts = Vec::new();
    for entry in fs::read_dir("sql")? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(|first: char| first.is_ascii_digit()) && name.ends_with(".sql") {
            parts.push(entry.path());
        }
    }
    parts.sort();
    let script: String = parts.iter().map(fs::read_to_string).collect::<Result<_, _>>()?;
    let source = format!("pgrx::extension_sql!({script:?}, name = \"install\", bootstrap);");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("install_script.rs"), source)?)
}
