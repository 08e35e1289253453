//! `lastcall migrate`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Result;

use super::print::{self, plain};
use crate::config::cli::Format;
use crate::migrate::{LARGEST_FILE, Migration, Note, migrate};
use crate::model::Mistake;

/// The values go to stdout, and what to know about them to stderr.
pub fn run(path: &Path, format: Format) -> Result<bool> {
    let migration = read(path).map_err(|error| Mistake(error.to_string())).and_then(|file| migrate(&file));
    let migration = migration.map_err(|why| Mistake(plain(&format!("{}: {why}", path.display()))))?;
    if format == Format::Json {
        print::json(&migration);
        return Ok(true);
    }
    let Migration { values, notes, unused } = migration;
    print::line(serde_saphyr::to_string(&values)?.trim_end());
    for Note { setting, text } in notes {
        print::progress(format!("{}\n    {text}", plain(&setting)));
    }
    if !unused.is_empty() {
        print::progress(format!("These have no counterpart, and need none as they are set: {}.", unused.join(", ")));
    }
    Ok(true)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut file = Vec::new();
    source.take(LARGEST_FILE as u64 + 1).read_to_end(&mut file)?;
    Ok(file)
}
