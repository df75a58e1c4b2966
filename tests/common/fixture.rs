//! One source file that builds a target (`FIX` is 0) and its patches (`FIX` is 1, 2...).
//! docs/testing.md gives the format.

use super::{Outcome, Target, sh};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const SETTINGS: [&str; 10] =
    ["forms", "needs", "cc", "patch-cc", "flags", "link", "libs", "module", "prepare", "launch"];

pub fn cases_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")
}

/// How a patch is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// A file of another name, with only what `PART` leaves in.
    Part,
    /// The edited source file, as a shared object.
    Unit,
    /// The whole program or library, built again.
    Rebuild,
}

/// The lines of a source that begin `//:` or `#:`.
#[derive(Default)]
pub struct Header {
    settings: HashMap<String, String>,
    pub steps: Vec<(String, String)>,
}

impl Header {
    pub fn parse(source: &str) -> Self {
        let mut header = Self::default();
        for line in source.lines().map(str::trim) {
            let Some(line) = line.strip_prefix("//: ").or(line.strip_prefix("#: ")) else { continue };
            let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
            if SETTINGS.contains(&word) {
                header.settings.insert(word.into(), rest.trim().into());
            } else {
                header.steps.push((word.into(), rest.trim().into()));
            }
        }
        header
    }

    pub fn get(&self, setting: &str) -> Option<&str> {
        self.settings.get(setting).map(String::as_str)
    }
}

/// Its files are removed when it is dropped.
pub struct Fixture {
    folder: TempDir,
    source: String,
    extension: String,
    pub header: Header,
}

impl Fixture {
    pub fn c(source: &str) -> Self {
        Self::new(source, "c")
    }

    /// `extension` is "c", "cc", "rs", or "sh" for a real program's recipe.
    pub fn new(source: &str, extension: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("fixture-").tempdir().unwrap();
        let sources = folder.path().join("src");
        fs::create_dir(&sources).unwrap();
        fs::write(sources.join(format!("case.{extension}")), source).unwrap();
        fs::copy(cases_folder().join("serve.c"), sources.join("serve.c")).unwrap();
        Self { folder, source: source.into(), extension: extension.into(), header: Header::parse(source) }
    }

    /// A scratch folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The folder in which the target is built and runs.
    pub fn home(&self) -> PathBuf {
        self.old().parent().unwrap().into()
    }

    /// The target's module.
    pub fn old(&self) -> PathBuf {
        self.build(0, Form::Rebuild)
    }

    /// Version `fix` as a unit, named patch.so.
    pub fn patch(&self, fix: u32) -> PathBuf {
        self.build(fix, Form::Unit)
    }

    /// Builds the target, runs its `prepare` command, and starts it. It may be started many times.
    #[track_caller]
    pub fn start(&self) -> Target {
        let home = self.home();
        if let Some(prepare) = self.header.get("prepare")
            && File::create_new(self.folder().join("prepared")).is_ok()
        {
            sh(&home, prepare);
        }
        match self.header.get("launch") {
            Some(launch) => {
                Target::spawn(Command::new("sh").args(["-c", &format!("exec {launch}")]).current_dir(home)).descend()
            }
            None => Target::start(&home.join("target")),
        }
    }

    /// Builds version `fix`, once, and returns the file that holds the fixture's code.
    pub fn build(&self, fix: u32, form: Form) -> PathBuf {
        let out = self.folder().join(format!("{form:?}{fix}").to_lowercase());
        if fs::create_dir(&out).is_ok() {
            // Programs are written by other processes: a file that we had open for writing while another test's
            // thread forked could not be run (ETXTBSY).
            let script = match &*self.extension {
                "sh" => format!("cp -r \"{}/{fix}/.\" \"$OUT\"", self.real_builds().display()),
                "rs" => self.rust_script(fix, form),
                _ => self.c_script(fix, form),
            };
            let sources = self.folder().join("src");
            Outcome::of(Command::new("sh").args(["-ec", &script]).env("OUT", &out).current_dir(sources)).ok();
        }
        out.join(if form == Form::Rebuild { self.module() } else { "patch.so" })
    }

    fn module(&self) -> &str {
        self.header.get("module").unwrap_or("target")
    }

    fn rust_script(&self, fix: u32, form: Form) -> String {
        let flags = self.header.get("flags").unwrap_or("-O");
        let rustc = format!("rustc --edition 2021 -g {flags} {}", if fix == 0 { "" } else { "--cfg fix" });
        match form {
            Form::Rebuild => format!(r#"{rustc} case.rs -o target; mv target "$OUT""#),
            _ => format!(
                r#"cp case.rs "$OUT/patch.rs"; cd "$OUT"; {rustc} --cfg part --crate-type cdylib patch.rs -o patch.so"#
            ),
        }
    }

    fn c_script(&self, fix: u32, form: Form) -> String {
        let get = |setting, default| self.header.get(setting).unwrap_or(default);
        let cc = get("cc", if self.extension == "cc" { "g++" } else { "gcc" });
        let flags = format!("-g {} -DFIX={fix}", get("flags", "-O2"));
        let (source, link, libs) = (format!("case.{}", self.extension), get("link", ""), get("libs", ""));
        let shared = format!(r#"{} {flags} -shared -fPIC -o "$OUT/patch.so""#, get("patch-cc", cc));
        let cc = format!("{cc} {flags}");
        match form {
            Form::Unit => return format!("{shared} {source} {libs}"),
            Form::Part => {
                let part = format!(r#""$OUT/patch.{}""#, self.extension);
                return format!("cp {source} {part}; {shared} -DPART {part} {libs}");
            }
            Form::Rebuild => {}
        }
        let (mut script, mut objects) = (String::new(), source.clone());
        if self.source.contains("OTHER") {
            script += &format!("cp {source} other.c; {cc} -DOTHER -c other.c; ");
            objects = format!("other.o {source}");
        }
        if self.module() == "libcase.so" {
            script += &format!(r#"{cc} -shared -fPIC {objects} {libs} -o "$OUT/libcase.so"; "#);
            objects = r#"-L"$OUT" -lcase -Wl,-rpath,'$ORIGIN'"#.into();
        }
        if !self.source.contains("int main(") {
            script += &format!("{cc} -x c -c serve.c; ");
            objects = format!("serve.o {objects}");
        }
        script + &format!(r#"{cc} {objects} {link} {libs} -pthread -o "$OUT/target""#)
    }

    /// Runs a real program's recipe, once for all test runs. It leaves version N in folder N.
    fn real_builds(&self) -> PathBuf {
        let helpers = fs::read_to_string(cases_folder().join("sources.sh")).unwrap();
        let lines = helpers.lines().chain(self.source.lines()).filter(|line| !line.starts_with("#:"));
        let recipe: String = lines.flat_map(|line| [line, "\n"]).collect();
        let name = format!("real-{}", hex::encode(&Sha256::digest(&recipe)[..6]));
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let lock = File::create(folder.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !folder.join("done").exists() {
            _ = fs::remove_dir_all(&folder);
            fs::create_dir(&folder).unwrap();
            Outcome::of(Command::new("bash").args(["-euc", &recipe]).env("OUT", &folder).current_dir(&folder)).ok();
            File::create(folder.join("done")).unwrap();
        }
        folder
    }
}
