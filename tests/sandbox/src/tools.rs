//! Installs the programs that the sandbox runs, once, outside the checkout.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

const RATTLER: &str = "py-rattler==0.30.0";
const MOTO: &str = "moto[server]==5.2.7";
const KUBERNETES: &[&str] =
    &["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16", "kubernetes-helm=4.2.0"];

/// The root of the checkout.
pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// etcd, helm, or one of Kubernetes' programs.
pub fn kubernetes(program: &str) -> PathBuf {
    from_conda(KUBERNETES).join(program)
}

pub fn consul() -> PathBuf {
    from_conda(&["consul=1.7.3"]).join("consul")
}

pub fn prometheus() -> PathBuf {
    from_conda(&["prometheus=2.34.0"]).join("prometheus")
}

fn from_conda(packages: &[&str]) -> PathBuf {
    let folder = installed(&packages.join("+"), |folder| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("install.py");
        run(Command::new(python_with(RATTLER).join("python")).arg(script).arg(folder).args(packages));
    });
    folder.join("bin")
}

pub fn moto() -> PathBuf {
    python_with(MOTO).join("moto_server")
}

fn python_with(package: &str) -> PathBuf {
    let folder = installed(package, |folder| {
        run(Command::new("python3").args(["-m", "venv"]).arg(folder));
        run(Command::new(folder.join("bin/python")).args(["-m", "pip", "install", "--quiet", package]));
    });
    folder.join("bin")
}

/// The folder is named after its contents, so a new version is a new folder.
fn installed(what: &str, install: impl FnOnce(&Path)) -> PathBuf {
    let home = || std::env::home_dir().expect("a home folder").join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("lastcall");
    let name = what.replace("kubernetes-", "").replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let (folder, done) = (cache.join(&name), cache.join(&name).join(".installed"));
    fs::create_dir_all(&cache).unwrap();
    let lock = File::create(cache.join(name + ".lock")).unwrap();
    lock.lock().unwrap();
    if !done.exists() {
        eprintln!("installing {what} into {}", cache.display());
        let _ = fs::remove_dir_all(&folder);
        install(&folder);
        File::create(done).unwrap();
    }
    folder
}

/// Runs a command to its end, and returns what it printed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Sends a signal such as `TERM` to a process that the sandbox has started.
pub fn signal(process: u32, signal: &str) {
    run(Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]));
}

/// The processor time that a process's living threads have used.
pub fn cpu_seconds(process: u32) -> f64 {
    let nanoseconds = |thread: fs::DirEntry| -> Option<f64> {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse().ok()
    };
    fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().filter_map(nanoseconds).sum::<f64>() / 1e9
}
