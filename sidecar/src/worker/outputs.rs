//! Which of a job's files are its artifacts, and storing them.

use std::{
    collections::BTreeMap,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use foldhash::{HashMap, HashSet};
use globset::GlobSet;
use reach_schemas::{Artifact, ArtifactFolder, LARGEST_FILE, Name};
use walkdir::WalkDir;

use crate::{
    jobs::{ArtifactWriter, patterns},
    ledger::Blob,
    work::blocking,
};

/// The two folders in a job's folder: where its command runs, and `$REACH_OUTPUT_DIR`.
pub const WORK: &str = "work";
pub const OUTPUT: &str = "output";

/// Its presence keeps a settled job's folder from being removed.
pub const KEEP: &str = "keep";

const MOST_FILES: usize = 100_000;

/// Size, and the times of the last write and change.
type Stamp = (u64, [i64; 4]);

/// A file that is an artifact but lies elsewhere: its path in the job's folder, its size, and where it is.
pub type Left = (PathBuf, u64, String);

#[derive(Clone, Default)]
pub struct Outputs {
    globs: Option<GlobSet>,
    /// The files that the job came with.
    before: HashMap<PathBuf, Stamp>,
    folders_before: HashSet<PathBuf>,
    pub has_succeeded: bool,
}

fn stamp(file: &Metadata) -> Stamp {
    (file.len(), [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()])
}

fn is_cache(path: &Path) -> bool {
    path.iter().any(|part| part == "__pycache__")
}

/// A link counts as the file that it leads to, if that lies in the job's folder. Nothing outside is ever found.
pub fn files_in(folder: &Path, part: &str) -> impl Iterator<Item = (PathBuf, Metadata)> {
    let entries = WalkDir::new(folder.join(part)).follow_root_links(false).into_iter().flatten();
    let is_inside = move |entry: &walkdir::DirEntry| {
        !entry.path_is_symlink() || entry.path().canonicalize().is_ok_and(|target| target.starts_with(folder))
    };
    entries.filter(is_inside).filter_map(move |entry| {
        Some((entry.path().strip_prefix(folder).ok()?.into(), entry.path().metadata().ok().filter(Metadata::is_file)?))
    })
}

/// The folders that no file's path shows: empty ones, and links with where they lead within the job's folder.
fn bare_folders_in(folder: &Path, part: &str) -> impl Iterator<Item = (PathBuf, Option<PathBuf>)> {
    let entries = WalkDir::new(folder.join(part)).follow_root_links(false).min_depth(1).into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_file() && entry.path().is_dir()).filter_map(move |entry| {
        let path = entry.path().strip_prefix(folder).ok()?.to_owned();
        if entry.path_is_symlink() {
            return Some((path, Some(link_target(folder, entry.path())?)));
        }
        entry.path().read_dir().ok()?.next().is_none().then_some((path, None))
    })
}

/// `None` unless it is a link that leads to something in the job's folder.
fn link_target(folder: &Path, link: &Path) -> Option<PathBuf> {
    let target = link.is_symlink().then(|| link.canonicalize().ok())??;
    Some(target.strip_prefix(folder).ok()?.into())
}

/// A path in the job's folder, without `work` or `output`.
fn short_name(path: &Path) -> PathBuf {
    path.iter().skip(1).collect()
}

/// By the artifact's path: its path in the job's folder, its size, and where it is if not here.
type Chosen = BTreeMap<PathBuf, (PathBuf, u64, Option<String>)>;

fn is_taken(chosen: &Chosen, name: &Path) -> bool {
    name.ancestors().any(|part| chosen.contains_key(part))
        || chosen.range(name.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(name))
}

/// Each chosen file as it is listed, with its path in the job's folder.
fn describe(folder: &Path, chosen: &Chosen) -> Vec<(Artifact, PathBuf)> {
    let names: HashMap<_, _> = chosen.iter().map(|(name, (path, ..))| (path, name)).collect();
    let describe = |(name, (path, size, place)): (&PathBuf, &(PathBuf, u64, Option<String>))| {
        let file = folder.join(path).metadata().ok();
        let target = link_target(folder, &folder.join(path)).and_then(|target| names.get(&target)?.to_str());
        // The API cannot show a time outside these years.
        let is_showable = |time: &SystemTime| time.duration_since(UNIX_EPOCH).is_ok_and(|age| age.as_secs() < 1 << 36);
        let artifact = Artifact {
            path: name.to_string_lossy().into(),
            size: *size,
            left_at: place.clone(),
            mode: file.as_ref().map(|file| file.mode() & 0o777),
            modified_at: file.and_then(|file| file.modified().ok()).filter(is_showable).map(Into::into),
            link_to: target.map(String::from),
        };
        (artifact, path.clone())
    };
    chosen.iter().map(describe).collect()
}

impl Outputs {
    /// Takes note of what is in the job's folder before it runs.
    pub fn before(folder: &Path, globs: Option<&[String]>) -> anyhow::Result<Self> {
        let globs = globs.map(patterns).transpose().map_err(anyhow::Error::msg)?;
        let before = files_in(folder, WORK).map(|(path, file)| (path, stamp(&file))).collect();
        let folders_before = bare_folders_in(folder, WORK).map(|(path, _)| path).collect();
        Ok(Self { globs, before, folders_before, has_succeeded: false })
    }

    /// Whether a file at this path in the job's folder is kept, given that the job has written it.
    pub fn wants(&self, path: &Path) -> bool {
        match (path.strip_prefix(WORK), &self.globs) {
            (Ok(path), Some(globs)) => globs.is_match(path),
            (Ok(path), None) => !is_cache(path),
            (Err(_), _) => path.starts_with(OUTPUT),
        }
    }

    /// A job that succeeds and makes files, of which its globs match none, has a slip in them. Its work must not go.
    /// `place` is where its working folder is.
    pub fn missed(&self, files: impl Iterator<Item = (PathBuf, u64)>, place: String) -> Option<Left> {
        self.globs.as_ref().filter(|globs| self.has_succeeded && !globs.is_empty())?;
        let mut made = None;
        for (path, size) in files.filter(|(path, _)| path.starts_with(WORK)) {
            if self.wants(&path) {
                return None;
            }
            if !self.before.contains_key(&path) && !is_cache(&path) {
                *made.get_or_insert(0) += size;
            }
        }
        Some((Path::new(WORK).join("(all that outputs did not match)"), made?, place))
    }

    /// Where both folders have the same, the working folder's goes under `work/`.
    fn choose(&self, folder: &Path, left: Vec<Left>) -> Chosen {
        let is_new =
            |path: &PathBuf, file: &Metadata| self.globs.is_some() || self.before.get(path) != Some(&stamp(file));
        let here = files_in(folder, OUTPUT)
            .chain(files_in(folder, WORK))
            .filter(|(path, file)| self.wants(path) && is_new(path, file));
        let mut all: BTreeMap<_, _> = here.map(|(path, file)| (path, (file.len(), None))).collect();
        all.extend(left.into_iter().map(|(path, size, place)| (path, (size, Some(place)))));
        let mut chosen = BTreeMap::new();
        for (path, (size, place)) in all {
            let mut name = short_name(&path);
            for parent in std::iter::successors(Some(WORK.to_owned()), |parent| Some(format!("{parent}_"))) {
                if !is_taken(&chosen, &name) {
                    break;
                }
                name = Path::new(&parent).join(short_name(&path));
            }
            chosen.insert(name, (path, size, place));
        }
        chosen
    }

    fn choose_folders(&self, folder: &Path, files: &Chosen) -> Vec<ArtifactFolder> {
        let all = bare_folders_in(folder, OUTPUT).chain(bare_folders_in(folder, WORK));
        let made = all.filter(|(path, _)| self.wants(path) && !self.folders_before.contains(path));
        let text = |path: &Path| short_name(path).to_str().filter(|name| !name.is_empty()).map(String::from);
        let describe = |(path, target): (PathBuf, Option<PathBuf>)| {
            let link_to = match target {
                Some(target) => Some(text(&target)?),
                None => None,
            };
            Some(ArtifactFolder { path: text(&path)?, link_to })
        };
        made.filter(|(path, _)| !is_taken(files, &short_name(path))).filter_map(describe).take(MOST_FILES).collect()
    }

    /// Returns the list for the job's record. If a file has to stay behind, the folder is marked to be kept.
    pub async fn store(
        self,
        mut writer: ArtifactWriter<'_>,
        worker: &Name,
        folder: &Path,
        mut left: Vec<Left>,
    ) -> Option<Blob> {
        let (owned, place) = (folder.to_owned(), format!("{worker}:{}", folder.join(WORK).display()));
        let (mut must_stay, folders, chosen) = blocking(move || {
            left.extend(self.missed(files_in(&owned, WORK).map(|(path, file)| (path, file.len())), place));
            let is_any_left = !left.is_empty();
            let chosen = self.choose(&owned, left);
            (is_any_left, self.choose_folders(&owned, &chosen), describe(&owned, &chosen))
        })
        .await;
        let mut place_of = |path: &Path| {
            must_stay = true;
            format!("{worker}:{}", folder.join(path).display())
        };
        writer.add_folders(folders);
        let beyond: Vec<_> = chosen.iter().skip(MOST_FILES).map(|(artifact, _)| artifact.size).collect();
        for (artifact, path) in chosen.into_iter().take(MOST_FILES) {
            let can_be_stored = path.to_str().is_some() && artifact.left_at.is_none() && artifact.size <= LARGEST_FILE;
            if !can_be_stored || writer.add(artifact.clone(), &folder.join(&path)).await.is_err() {
                writer.leave(&artifact.path, artifact.size, artifact.left_at.unwrap_or_else(|| place_of(&path)));
            }
        }
        if !beyond.is_empty() {
            writer.leave(&format!("({} more files)", beyond.len()), beyond.iter().sum(), place_of(Path::new("")));
        }
        let list = writer.finish().await.inspect_err(|error| tracing::warn!(folder = %folder.display(), %error, "cannot store a job's artifacts; they stay here"));
        if must_stay || list.is_err() {
            let folder = folder.to_owned();
            if let Err(error) = blocking(move || keep(&folder)).await {
                tracing::warn!(%error, "cannot sync the files of a job that stay here");
            }
        }
        list.ok().flatten()
    }
}

/// The job's record is about to say that its files are here, so they must survive a power cut.
fn keep(folder: &Path) -> std::io::Result<()> {
    let mark = std::fs::File::create(folder.join(KEEP))?;
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(&mark)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    mark.sync_all()
}
