use super::failure::Usage;
use super::options::RuleOptions;
use super::output::{GOOD, Output};
use super::{progress, verdict};
use anyhow::{Context, Result, bail};
use hotfix::BuildOptions;
use hotfix::text::Plain;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Make a small, self-contained patch that holds only what changed
///
/// The patch is checked here, once. It then attaches to any process that runs the build OLD, even a stripped copy on a
/// machine with no debug information, and to no other build. The same inputs give the same bytes.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix build release/shop build/shop -o fix-total.so
  hotfix build release/shop patch.so --bundle libz.so.1 -o new-zlib.so")]
pub struct Arguments {
    /// The executable or library as it runs
    old: PathBuf,
    /// The file that holds the fixed code
    new: PathBuf,
    /// Where to write the patch; its file name becomes its name
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    path: PathBuf,
    /// Put a library inside the patch; it loads from memory, and is private to the patch
    #[arg(long, value_name = "LIB")]
    bundle: Vec<PathBuf>,
    /// Put a library inside that needs a real file; it goes to a private folder on first use
    #[arg(long, value_name = "LIB")]
    unpack: Vec<PathBuf>,
    /// Let later patches use this function or variable of the patch
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    export: Vec<String>,
    #[command(flatten)]
    rules: RuleOptions,
}

pub fn run(Arguments { old, new, path, bundle, unpack, export, rules }: Arguments, output: Output) -> Result<()> {
    let shown = Plain(path.display());
    if [&old, &new].into_iter().chain(&bundle).chain(&unpack).any(|input| is_same_file(input, &path)) {
        bail!(Usage(format!("{shown} is one of the inputs, and would be lost; give -o another file")));
    }
    let options = BuildOptions { bundle, unpack, export };
    let (verdict, bytes) =
        progress::during("building the patch", || hotfix::build(&old, &new, &rules.into(), &options))?;
    write_whole(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;

    let (size, module, details) = (bytes.len(), Plain(&verdict.module), verdict::details(&verdict));
    let mut json = verdict::json(&verdict, "built");
    json["path"] = path.to_string_lossy().into();
    json["bytes"] = size.into();
    output.result(json, format_args!("{GOOD}built{GOOD:#} {shown} for {module}: {size} bytes{details}"))
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    matches!((identity(a), identity(b)), (Ok(a), Ok(b)) if a == b)
}

/// A reader never sees half a patch, and a failure leaves an earlier one as it was.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would put a file in the place of a device, or of a link.
    if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
        return fs::write(path, bytes);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.persist(&path)?;
    Ok(())
}
