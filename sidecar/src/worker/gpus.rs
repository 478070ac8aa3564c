//! Finding a machine's cards, and the locks that keep two workers from giving out the same one.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::Context;
use reach_schemas::{DeviceId, Gpu, GpuState};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Command, time::timeout};

use crate::host::Child;

/// For `sh`, here or over SSH.
pub const DETECT: &str = include_str!("detect_gpus.sh");

/// A card's lock is a folder of this name followed by its UUID. Any user can lock a folder, and cleaners of /tmp
/// leave a locked one alone.
pub const LOCK_PREFIX: &str = "agent-reach-";

/// `nvidia-smi` hangs when a card has fallen off the bus.
pub const DETECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Which of a machine's cards to offer. Each is named by its index, or by enough of its UUID to tell it apart.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum GpuChoice {
    #[default]
    All,
    /// As an operator wrote it. A name that fits no card is a mistake.
    Named(Vec<String>),
    /// `CUDA_VISIBLE_DEVICES`. As for CUDA, the list ends at the first name that fits no card.
    Visible(Vec<String>),
}

#[derive(Default)]
pub struct Found {
    pub cards: Vec<Gpu>,
    pub warning: Option<String>,
    /// The names of [`GpuChoice::Named`] that fit no card.
    pub unknown: Vec<String>,
}

impl GpuChoice {
    pub fn named(list: &str) -> Self {
        match list.trim() {
            "all" => Self::All,
            list => Self::Named(names(list).filter(|name| !["", "none", "-1"].contains(&name.as_str())).collect()),
        }
    }

    pub fn visible(list: &str) -> Self {
        match list.trim() {
            "all" => Self::All,
            "" => Self::Named(Vec::new()),
            list => Self::Visible(names(list).collect()),
        }
    }
}

fn names(list: &str) -> impl Iterator<Item = String> {
    list.split(',').map(|name| name.trim().into())
}

/// This machine's cards.
pub async fn detect(choice: &GpuChoice) -> anyhow::Result<Found> {
    if *choice == GpuChoice::Named(Vec::new()) {
        return Ok(Found::default());
    }
    let (reader, writer) = io::pipe()?;
    let _whole_group = Child::spawn(
        Command::new("/bin/sh").args(["-c", DETECT]).stdin(Stdio::null()).stdout(writer).stderr(Stdio::null()),
    )?;
    let (mut reader, mut printed) = (pipe::Receiver::from_owned_fd(reader.into())?, Vec::new());
    timeout(DETECTION_TIMEOUT, reader.read_to_end(&mut printed)).await.context("nvidia-smi does not answer")??;
    Ok(parse(&String::from_utf8_lossy(&printed), choice))
}

/// Reads what [`DETECT`] prints.
pub fn parse(printed: &str, choice: &GpuChoice) -> Found {
    let cards = cards_in(printed);
    let mut warnings = Vec::from_iter(
        printed
            .lines()
            .find_map(|line| line.strip_prefix("failed: "))
            .map(|said| format!("nvidia-smi fails with {said}")),
    );
    let (chosen, unknown) = chosen_uuids(&cards, choice);
    let mut offered = Vec::new();
    for (index, (card, slices)) in cards {
        let is_chosen = |uuid: &String| chosen.as_ref().is_none_or(|chosen| chosen.contains(uuid));
        let is_in_mig_mode = printed.lines().any(|line| line.strip_prefix("mig: ") == Some(&card.uuid));
        match (slices.is_empty(), is_chosen(&card.uuid)) {
            (false, is_whole_chosen) => {
                offered.extend(slices.into_iter().filter(|slice| is_whole_chosen || is_chosen(&slice.uuid)));
            }
            (true, true) if is_in_mig_mode => {
                warnings.push(format!("GPU {index} is in MIG mode without slices, so CUDA cannot use it"));
            }
            (true, true) => offered.push(card),
            (true, false) => {}
        }
    }
    Found { cards: offered, warning: (!warnings.is_empty()).then(|| warnings.join("; ")), unknown }
}

/// By index, each with its slices.
type Cards = BTreeMap<u32, (Gpu, Vec<Gpu>)>;

/// The UUIDs, or `None` for all; and the names that are mistakes.
fn chosen_uuids(cards: &Cards, choice: &GpuChoice) -> (Option<Vec<String>>, Vec<String>) {
    let uuid_of = |name: &String| {
        if let Ok(index) = name.parse() {
            return cards.get(&index).map(|(card, _)| card.uuid.clone());
        }
        let all = cards.values().flat_map(|(card, slices)| slices.iter().chain([card]));
        let matching: Vec<_> = all.filter(|card| name.len() > 4 && card.uuid.starts_with(name)).collect();
        let exact = matching.iter().find(|card| card.uuid == *name);
        exact.or(matching.first().filter(|_| matching.len() == 1)).map(|card| card.uuid.clone())
    };
    match choice {
        GpuChoice::All => (None, Vec::new()),
        GpuChoice::Visible(names) => (Some(names.iter().map_while(uuid_of).collect()), Vec::new()),
        GpuChoice::Named(names) => {
            let unknown = names.iter().filter(|name| uuid_of(name).is_none()).cloned().collect();
            (Some(names.iter().filter_map(uuid_of).collect()), unknown)
        }
    }
}

fn cards_in(printed: &str) -> Cards {
    let card = |device_id, uuid: &str, model: &str| Gpu {
        device_id,
        uuid: uuid.into(),
        model: model.trim().into(),
        memory_total_mib: None,
        memory_free_mib: None,
        state: GpuState::Free,
        job_id: None,
    };
    let is_uuid =
        |text: &&str| text.len() > 4 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte));
    let mebibytes = |field: &str| field.trim().trim_end_matches("MiB").trim_end().parse().ok();
    let (mut cards, mut latest) = (Cards::new(), None);
    for line in printed.lines().map(str::trim) {
        let listed =
            line.strip_suffix(')').and_then(|line| line.rsplit_once("(UUID: ")).filter(|(_, uuid)| is_uuid(uuid));
        if let Some((start, uuid)) = listed {
            if let Some((index, model)) = start.strip_prefix("GPU ").and_then(|rest| rest.split_once(':')) {
                latest = index.parse().ok();
                cards.extend(latest.map(|index| (index, (card(DeviceId::Index(index), uuid, model), Vec::new()))));
            } else if let (Some(profile), Some((parent, slices))) = (
                start.strip_prefix("MIG ").and_then(|rest| rest.split_whitespace().next()),
                latest.and_then(|index| cards.get_mut(&index)),
            ) {
                let gigabytes = profile.split(['.', '+']).find_map(|part| part.strip_suffix("gb")?.parse::<u32>().ok());
                let model = format!("{} MIG {profile}", parent.model);
                let memory_total_mib = gigabytes.map(|gigabytes| (u64::from(gigabytes) * 1_000_000_000) >> 20);
                slices.push(Gpu { memory_total_mib, ..card(DeviceId::Slice(uuid.into()), uuid, &model) });
            }
        } else if let [index, uuid, total, free, model] = line.splitn(5, ',').map(str::trim).collect::<Vec<_>>()[..]
            && let (Ok(index), true) = (index.parse(), is_uuid(&uuid))
        {
            let (card, _) =
                cards.entry(index).or_insert_with(|| (card(DeviceId::Index(index), uuid, model), Vec::new()));
            (card.memory_total_mib, card.memory_free_mib) = (mebibytes(total), mebibytes(free));
            if card.memory_total_mib.zip(card.memory_free_mib).is_some_and(|(total, free)| free < total / 2) {
                card.state = GpuState::Occupied;
            }
        }
    }
    cards
}

/// Older drivers put slashes into a slice's UUID.
pub fn lock_name(uuid: &str) -> String {
    format!("{LOCK_PREFIX}{}", uuid.replace('/', "-"))
}

/// `None` if another process has the card.
pub fn try_lock(folder: &Path, uuid: &str) -> io::Result<Option<File>> {
    let path = folder.join(lock_name(uuid));
    if fs::create_dir(&path).is_ok() {
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    }
    let lock = File::open(path)?;
    crate::host::files::if_unlocked(lock)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRINTED: &str = "\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aaaa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0a0)
  MIG 1g.5gb+me   Device  1: (UUID: MIG-a1a1)
Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error
GPU 2: NVIDIA GB10 (UUID: GPU-cccc)
GPU 3: Quadro (Mobile), rev 2 (UUID: GPU-dddd)
0, GPU-aaaa, [Insufficient Permissions], [Insufficient Permissions], NVIDIA A100-SXM4-40GB
1, [GPU is lost], [GPU is lost], [GPU is lost], [Unknown Error]
2, GPU-cccc, [N/A], [N/A], NVIDIA GB10
3, GPU-dddd, 8192 MiB, 900 MiB, Quadro (Mobile), rev 2
";

    #[test]
    fn slices_stand_for_their_parent_and_neither_a_dead_card_nor_an_unknown_number_hides_one() {
        let cards = parse(PRINTED, &GpuChoice::All).cards;
        let seen: Vec<_> =
            cards.iter().map(|card| (card.device_id.to_string(), card.memory_total_mib, card.state)).collect();
        let free = |id: &str, total| (id.to_owned(), total, GpuState::Free);
        let filled = ("3".into(), Some(8192), GpuState::Occupied);
        assert_eq!(seen, [free("MIG-a0a0", Some(19_073)), free("MIG-a1a1", Some(4768)), free("2", None), filled]);
        assert_eq!(cards[3].model, "Quadro (Mobile), rev 2");
    }

    fn chosen(choice: GpuChoice) -> Vec<String> {
        parse(PRINTED, &choice).cards.into_iter().map(|card| card.uuid).collect()
    }

    #[test]
    fn a_choice_of_cards_goes_by_index_or_by_the_start_of_a_uuid() {
        assert_eq!(chosen(GpuChoice::named("0,GPU-dd")), ["MIG-a0a0", "MIG-a1a1", "GPU-dddd"]);
        assert_eq!(chosen(GpuChoice::named("MIG-a1a1")), ["MIG-a1a1"]);
        assert_eq!(parse(PRINTED, &GpuChoice::named("2,7,MIG-a")).unknown, ["7", "MIG-a"]);
    }

    #[test]
    fn the_visible_devices_end_at_the_first_name_that_fits_no_card() {
        assert_eq!(chosen(GpuChoice::visible("2,-1,3")), ["GPU-cccc"]);
        assert_eq!(chosen(GpuChoice::visible("GPU-d,9,2")), ["GPU-dddd"]);
        assert!(chosen(GpuChoice::visible("NoDevFiles")).is_empty());
    }

    #[test]
    fn a_card_in_mig_mode_without_slices_is_left_out_with_a_warning() {
        let found = parse(&format!("{PRINTED}mig: GPU-aaaa\nmig: GPU-cccc\n"), &GpuChoice::All);
        assert_eq!(Vec::from_iter(found.cards.iter().map(|card| &card.uuid)), ["MIG-a0a0", "MIG-a1a1", "GPU-dddd"]);
        assert!(found.warning.unwrap().starts_with("GPU 2 is in MIG mode"));
    }
}
