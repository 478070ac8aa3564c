//! Which of a job's files are its artifacts, and storing them.

use std::{
    collections::BTreeMap,
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use globset::GlobSet;
use reach_schemas::{LARGEST_FILE, Name};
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

impl Outputs {
    /// Takes note of what is in the job's folder before it runs.
    pub fn before(folder: &Path, globs: Option<&[String]>) -> anyhow::Result<Self> {
        let globs = globs.map(patterns).transpose().map_err(anyhow::Error::msg)?;
        let before = files_in(folder, WORK).map(|(path, file)| (path, stamp(&file))).collect();
        Ok(Self { globs, before, has_succeeded: false })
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

    /// By the artifact's path. Where both folders have the same, the working folder's goes under `work/`.
    fn choose(&self, folder: &Path, left: Vec<Left>) -> BTreeMap<PathBuf, (PathBuf, u64, Option<String>)> {
        let is_new =
            |path: &PathBuf, file: &Metadata| self.globs.is_some() || self.before.get(path) != Some(&stamp(file));
        let here = files_in(folder, OUTPUT)
            .chain(files_in(folder, WORK))
            .filter(|(path, file)| self.wants(path) && is_new(path, file));
        let mut all: BTreeMap<_, _> = here.map(|(path, file)| (path, (file.len(), None))).collect();
        all.extend(left.into_iter().map(|(path, size, place)| (path, (size, Some(place)))));
        let mut chosen = BTreeMap::new();
        for (path, (size, place)) in all {
            let mut name: PathBuf = path.iter().skip(1).collect();
            let is_taken = |name: &PathBuf| {
                name.ancestors().any(|part| chosen.contains_key(part))
                    || chosen
                        .range(name.clone()..)
                        .next()
                        .is_some_and(|(next, _): (&PathBuf, _)| next.starts_with(name))
            };
            for parent in std::iter::successors(Some(WORK.to_owned()), |parent| Some(format!("{parent}_"))) {
                if !is_taken(&name) {
                    break;
                }
                name = Path::new(&parent).join(path.iter().skip(1).collect::<PathBuf>());
            }
            chosen.insert(name, (path, size, place));
        }
        chosen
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
        let (mut must_stay, chosen) = blocking(move || {
            left.extend(self.missed(files_in(&owned, WORK).map(|(path, file)| (path, file.len())), place));
            (!left.is_empty(), self.choose(&owned, left))
        })
        .await;
        let mut place_of = |path: &Path| {
            must_stay = true;
            format!("{worker}:{}", folder.join(path).display())
        };
        let beyond: Vec<_> = chosen.values().skip(MOST_FILES).map(|(_, size, _)| *size).collect();
        for (name, (path, size, place)) in chosen.into_iter().take(MOST_FILES) {
            let is_stored = match name.to_str().filter(|_| place.is_none() && size <= LARGEST_FILE) {
                Some(name) => writer.add(name, size, &folder.join(&path)).await.is_ok(),
                None => false,
            };
            if !is_stored {
                writer.leave(&name.to_string_lossy(), size, place.unwrap_or_else(|| place_of(&path)));
            }
        }
        if !beyond.is_empty() {
            writer.leave(&format!("({} more files)", beyond.len()), beyond.iter().sum(), place_of(Path::new("")));
        }
        let list = writer.finish().await.inspect_err(|error| tracing::warn!(folder = %folder.display(), %error, "cannot store a job's artifacts; they stay here"));
        if must_stay || list.is_err() {
            let _ = std::fs::write(folder.join(KEEP), "");
        }
        list.ok().flatten()
    }
}
