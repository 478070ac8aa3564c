//! Finding a machine's cards, and the locks that keep two workers from giving out the same one.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use reach_schemas::{DeviceId, Gpu, GpuState};

/// For `sh`, here or over SSH.
pub const DETECT: &str = include_str!("detect_gpus.sh");

/// A card's lock is a folder of this name followed by its UUID. Any user can lock a folder, and cleaners of /tmp
/// leave a locked one alone.
pub const LOCK_PREFIX: &str = "agent-reach-";

/// Reads what [`DETECT`] prints. With `only`, just those indices count, and their slices.
pub fn parse(printed: &str, only: Option<&[String]>) -> Vec<Gpu> {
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
    let (mut cards, mut latest) = (BTreeMap::<u32, (Gpu, Vec<Gpu>)>::new(), None);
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
    let offered = cards.into_iter().flat_map(|(index, (card, slices))| {
        let parent = [index.to_string(), card.uuid.clone()];
        let is_wanted = move |card: &Gpu| {
            only.is_none_or(|only| only.iter().any(|name| parent.contains(name) || *name == card.uuid))
        };
        if slices.is_empty() { vec![card] } else { slices }.into_iter().filter(is_wanted)
    });
    offered.collect()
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
        let cards = parse(PRINTED, None);
        let seen: Vec<_> =
            cards.iter().map(|card| (card.device_id.to_string(), card.memory_total_mib, card.state)).collect();
        let free = |id: &str, total| (id.to_owned(), total, GpuState::Free);
        let filled = ("3".into(), Some(8192), GpuState::Occupied);
        assert_eq!(seen, [free("MIG-a0a0", Some(19_073)), free("MIG-a1a1", Some(4768)), free("2", None), filled]);
        assert_eq!(cards[3].model, "Quadro (Mobile), rev 2");
    }

    #[test]
    fn a_choice_of_cards_goes_by_index_or_uuid() {
        let chosen = |only: &[&str]| {
            let only: Vec<_> = only.iter().map(ToString::to_string).collect();
            parse(PRINTED, Some(&only)).into_iter().map(|card| card.uuid).collect::<Vec<_>>()
        };
        assert_eq!(chosen(&["0", "GPU-dddd"]), ["MIG-a0a0", "MIG-a1a1", "GPU-dddd"]);
        assert_eq!(chosen(&["MIG-a1a1"]), ["MIG-a1a1"]);
    }
}
