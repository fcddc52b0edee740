//! Finding and loading NIXL at run time.
//!
//! `nixl-sys` aborts the process if a call finds no library or no symbol, so nothing calls it
//! without a [`Library`], which proves that both are there.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use libloading::os::unix::{Library as Loaded, RTLD_LOCAL, RTLD_NOW};

use super::verbs;
use crate::transport::{settings::NixlBackend, unavailable::Unavailable};

const NAME: &str = "libnixl_capi.so";
const WHEELS: [&str; 2] = [".nixl_cu12.mesonpy.libs", ".nixl_cu13.mesonpy.libs"];
/// The youngest calls that we make. A library that has these has the rest.
const SYMBOLS: [&str; 4] = [
    "nixl_capi_create_configured_agent",
    "nixl_capi_create_xfer_req",
    "nixl_capi_get_xfer_status",
    "nixl_capi_invalidate_remote_md",
];
/// NIXL 1.4 lacks it, and then an agent has one worker.
const CHOOSE_WORKER: &str = "nixl_capi_opt_args_set_custom_param";

/// NIXL, loaded for the rest of the process's life.
#[derive(Clone, Debug)]
pub struct Library {
    pub path: PathBuf,
    pub backend: NixlBackend,
    /// The provider that libfabric's plugin takes here, if it has said.
    pub provider: Option<String>,
    /// Whether a transfer can name the UCX worker that is to carry it.
    pub can_choose_worker: bool,
}

/// `explicit` (the library, or a folder that holds it), or else the makers' wheel, or else a name for
/// the loader to look for.
pub fn find(explicit: Option<&Path>) -> PathBuf {
    match explicit {
        Some(folder) if folder.is_dir() => (WHEELS.iter().map(|w| folder.join(w).join(NAME)))
            .find(|path| path.exists())
            .unwrap_or_else(|| folder.join(NAME)),
        Some(file) => std::path::absolute(file).unwrap_or_else(|_| file.into()),
        None => find_wheel().unwrap_or_else(|| NAME.into()),
    }
}

pub(super) fn is_wheel(path: &Path) -> bool {
    path.parent().is_some_and(|folder| WHEELS.iter().any(|wheel| folder.ends_with(wheel)))
}

impl Library {
    pub(super) fn load(
        path: PathBuf,
        backend: NixlBackend,
        provider: Option<String>,
    ) -> Result<Self, Unavailable> {
        if backend == NixlBackend::Ucx {
            verbs::load(&path);
        }
        let absent = |why: String| Unavailable::NotInstalled { path: path.clone(), why };
        let loaded =
            open(&path).map_err(|why| lacks(&path, &why).unwrap_or_else(|| absent(why)))?;
        // `nixl-sys` opens it by its bare name, which must now lead to a library that has it all.
        let by_name = open(NAME.as_ref()).map_err(|_| absent(format!("it is not {NAME}")))?;
        // SAFETY: the symbol is only looked up, never used.
        let has = |symbol: &str| unsafe { by_name.get::<*const ()>(symbol) }.is_ok();
        if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| !has(symbol)) {
            return Err(absent(format!("it lacks {symbol}: too old, or not NIXL")));
        }
        let can_choose_worker = has(CHOOSE_WORKER);
        std::mem::forget((loaded, by_name));
        Ok(Self { path, backend, provider, can_choose_worker })
    }

    /// NIXL only says that a backend is unsupported, so the loader is asked again.
    pub(super) fn why_no_plugin(&self) -> Unavailable {
        let beside = || Some(mapped("libnixl.so")?.parent()?.join("plugins"));
        let folder = env::var_os("NIXL_PLUGIN_DIR").map(PathBuf::from).or_else(beside);
        let path =
            folder.unwrap_or_default().join(format!("libplugin_{}.so", self.backend.plugin()));
        let why = match open(&path).map(std::mem::forget) {
            Ok(()) => format!("{} is of another release of NIXL", path.display()),
            Err(why) => why,
        };
        lacks(&path, &why).unwrap_or(Unavailable::NoPlugin { backend: self.backend, why })
    }
}

/// The error is in the loader's own words.
fn open(path: &Path) -> Result<Loaded, String> {
    // SAFETY: loading runs the library's initialisers. The operator chose it, or installed it.
    let loaded = unsafe { Loaded::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    loaded.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
}

/// What the system lacks, if that is why the loader said `why` of a file that is itself in order.
fn lacks(path: &Path, why: &str) -> Option<Unavailable> {
    let (culprit, fault) = why.split_once(": ")?;
    let path = path.to_owned();
    if fault.starts_with("version `") || fault.starts_with("undefined symbol") {
        return Some(Unavailable::OldLibrary { path, why: why.into() });
    }
    (Path::new(culprit) != path)
        .then(|| Unavailable::MissingLibrary { path, library: culprit.into() })
}

/// The file of a loaded library whose name begins like this.
pub(super) fn mapped(prefix: &str) -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_it =
        |path: &&Path| path.file_name().is_some_and(|n| n.to_string_lossy().starts_with(prefix));
    paths.find(is_it).map(Path::to_owned)
}

/// Looks in the Python environments around this binary, the active one, and those on `PATH`.
fn find_wheel() -> Option<PathBuf> {
    let exe = env::current_exe().ok();
    let around = exe.iter().flat_map(|exe| exe.ancestors().skip(2).take(2));
    let mut prefixes: Vec<_> = around.flat_map(|dir| [dir.to_owned(), dir.join(".venv")]).collect();
    prefixes
        .extend(["VIRTUAL_ENV", "CONDA_PREFIX"].iter().filter_map(env::var_os).map(PathBuf::from));
    let path = env::var_os("PATH").unwrap_or_default();
    let bins = env::split_paths(&path).filter(|bin| bin.is_absolute());
    prefixes.extend(bins.filter_map(|bin| bin.parent().map(Path::to_owned)));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    let pythons = (prefixes.iter().filter_map(|prefix| fs::read_dir(prefix.join("lib")).ok()))
        .flat_map(|entries| entries.flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .flat_map(|packages| WHEELS.map(|wheel| packages.join(wheel).join(NAME)))
        .find(|path| path.exists())
}

/// Ends the process without running destructors, since NIXL's crash while its threads run.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}
