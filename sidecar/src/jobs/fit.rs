//! Whether a worker could ever run a job, and if not, why.

use reach_schemas::{AgentId, DeviceId, Gpu, MachinePart, Name, SandboxKind, Site, Size};

use super::{Job, Offer};
use crate::access::Trust;

/// Vendors round up: a card sold as 24 GB can report 23.8.
const MEMORY_TOLERANCE_PERCENT: u64 = 2;

/// All that decides where a job can run. Jobs with equal demands are interchangeable to the scheduler.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Demand {
    pub queue: Name,
    /// `None` for an operator.
    pub submitter: Option<AgentId>,
    pub worker: Option<Name>,
    pub host: Option<String>,
    pub sandbox: Option<SandboxKind>,
    pub gpus: usize,
    pub gpu_memory: Option<Size>,
    pub gpu_model: Option<String>,
    pub mounts: Vec<Name>,
    pub profile: Option<Name>,
    pub secrets: Vec<Name>,
    pub has_requirements: bool,
    pub has_agents_code: bool,
}

impl Demand {
    pub fn of(job @ Job { request, envelope, .. }: &Job) -> Self {
        Self {
            queue: request.queue(),
            submitter: envelope.sender.id.clone().filter(|_| envelope.sender.trust != Trust::Operator),
            worker: request.worker.clone(),
            host: request.remote_server.clone(),
            sandbox: request.sandbox(),
            gpus: request.gpus.unwrap_or(0) as usize,
            gpu_memory: request.gpu_memory,
            gpu_model: request.gpu_model.clone(),
            mounts: request.mounts.clone(),
            profile: request.profile.clone(),
            secrets: request.secrets.clone(),
            has_requirements: !request.requirements.is_empty(),
            has_agents_code: job.has_agents_code(),
        }
    }

    /// What it needs of a machine on which it runs in `sandbox`.
    pub fn parts(&self, sandbox: SandboxKind) -> Vec<MachinePart> {
        let mut parts = vec![MachinePart::Disk];
        parts.extend(self.mounts.iter().cloned().map(MachinePart::Mount));
        parts.extend(self.profile.clone().map(MachinePart::Profile));
        if sandbox == SandboxKind::Docker {
            parts.push(MachinePart::Docker);
            return parts;
        }
        parts.extend(self.has_agents_code.then_some(MachinePart::Confinement));
        parts.extend((self.has_requirements && self.profile.is_none()).then_some(MachinePart::Python));
        parts
    }

    /// Whether the card is of the right kind, whoever has it now.
    pub fn suits(&self, card: &Gpu) -> bool {
        let is_large_enough = |wanted: Size| {
            card.memory_total_mib
                .is_some_and(|total| (total << 20) / 100 * (100 + MEMORY_TOLERANCE_PERCENT) >= wanted.0)
        };
        // By whole words, since an A10 is no A100 and an L4 no L40S.
        let is_named =
            |wanted: &String| words(wanted).all(|word| words(&card.model).any(|has| has.eq_ignore_ascii_case(word)));
        // A process can use only one slice.
        (self.gpus == 1 || matches!(card.device_id, DeviceId::Index(_)))
            && self.gpu_memory.is_none_or(is_large_enough)
            && self.gpu_model.as_ref().is_none_or(is_named)
    }

    /// Such as "2 GPUs of model H100".
    pub fn cards(&self) -> String {
        let model = self.gpu_model.as_ref().map(|model| format!(" of model {model}")).unwrap_or_default();
        let memory = self.gpu_memory.map(|memory| format!(" with {memory}")).unwrap_or_default();
        format!("{} GPU{}{model}{memory}", self.gpus, if self.gpus == 1 { "" } else { "s" })
    }
}

/// "RTX4090" and "RTX 4090" are the same words; "L40S" is one, as the letters after a number belong to it.
fn words(name: &str) -> impl Iterator<Item = &str> {
    let parts = name.split(|letter: char| !letter.is_alphanumeric()).flat_map(|word| {
        let (letters, rest) = word.split_at(word.find(|letter: char| letter.is_ascii_digit()).unwrap_or(0));
        if letters.len() > 2 { [letters, rest] } else { [word, ""] }
    });
    parts.filter(|word| !word.is_empty())
}

/// What stands in the way. The later in this list, the closer the worker comes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    Queue,
    Worker,
    Submitter,
    Host,
    Sandbox,
    Lacks(&'static str, Name),
    /// With how many suitable ones it has.
    Gpus(usize),
    Unreachable,
    /// With the worker's name and the reason.
    Paused(String),
    Draining,
}

pub fn misfit(offer: &Offer, site: &Site, demand: &Demand) -> Option<Misfit> {
    let worker = &offer.worker;
    let lacking = |noun, wanted: &[Name], declared: &[Name]| {
        wanted.iter().find(|name| !declared.contains(name)).map(|name| Misfit::Lacks(noun, name.clone()))
    };
    let suitable = || site.gpus.iter().filter(|card| demand.suits(card)).count();
    let paused = || {
        let sandbox = demand.sandbox.or(site.sandboxes.first().copied())?;
        let pause = site.paused.iter().find(|pause| demand.parts(sandbox).contains(&pause.part))?;
        Some(Misfit::Paused(format!("\"{}\" is {pause}", worker.name)))
    };
    (!worker.queues.contains(&demand.queue))
        .then_some(Misfit::Queue)
        .or_else(|| demand.worker.as_ref().is_some_and(|name| *name != worker.name).then_some(Misfit::Worker))
        .or_else(|| demand.submitter.as_ref().is_some_and(|id| !offer.allows(id)).then_some(Misfit::Submitter))
        .or_else(|| (demand.host.is_some() && demand.host != site.host).then_some(Misfit::Host))
        .or_else(|| demand.sandbox.is_some_and(|kind| !site.sandboxes.contains(&kind)).then_some(Misfit::Sandbox))
        .or_else(|| lacking("mount", &demand.mounts, &worker.mounts))
        .or_else(|| lacking("profile", demand.profile.as_slice(), &worker.profiles))
        .or_else(|| lacking("secret", &demand.secrets, &worker.secrets))
        .or_else(|| (!site.reachable).then_some(Misfit::Unreachable))
        .or_else(|| (demand.gpus > 0 && suitable() < demand.gpus).then(|| Misfit::Gpus(suitable())))
        .or_else(paused)
        .or_else(|| worker.draining.then_some(Misfit::Draining))
}

/// The misfit of the worker that comes closest. `None` if one fits.
pub fn least_misfit(offers: &[std::sync::Arc<Offer>], demand: &Demand) -> Option<Misfit> {
    let sites = offers.iter().flat_map(|offer| offer.worker.sites.iter().map(move |site| misfit(offer, site, demand)));
    Some(sites.collect::<Option<Vec<_>>>()?.into_iter().max().unwrap_or(Misfit::Queue))
}

pub fn why_it_waits(offers: &[std::sync::Arc<Offer>], demand: &Demand) -> String {
    let or_nothing = |name: Option<String>| name.unwrap_or_default();
    let lack = match least_misfit(offers, demand) {
        None if demand.gpus > 0 => return format!("waiting for {} to be free", demand.cards()),
        None => return "waiting for a free slot".into(),
        Some(Misfit::Queue) => "is running; start one with `reach worker`".into(),
        Some(Misfit::Worker) => format!("is named \"{}\"", or_nothing(demand.worker.as_ref().map(Name::to_string))),
        Some(Misfit::Submitter) => "allows its sender".into(),
        Some(Misfit::Host) => format!("has the remote server \"{}\"", or_nothing(demand.host.clone())),
        Some(Misfit::Sandbox) => {
            format!("offers the {} sandbox", or_nothing(demand.sandbox.map(|kind| kind.to_string())))
        }
        Some(Misfit::Lacks(noun, name)) => format!("has the {noun} \"{name}\""),
        Some(Misfit::Gpus(most)) => format!("has {}; the most on one machine is {most}", demand.cards()),
        Some(Misfit::Unreachable) => "can reach the SSH host just now".into(),
        Some(Misfit::Paused(why)) => format!("can run it just now; {why}"),
        Some(Misfit::Draining) => "that could run it is staying".into(),
    };
    format!("no worker of the queue \"{}\" {lack}", demand.queue)
}

#[cfg(test)]
mod tests {
    use reach_schemas::GpuState;

    use super::*;
    use crate::ledger::Work;

    #[test]
    fn cards_match_by_the_words_of_their_names_and_by_their_advertised_memory() {
        let any = Demand::of(&Job::decode(include_bytes!("../../../tests/formats/job-1.json")).unwrap());
        let suits = |(model, mib): (&str, u64), wanted_model: &str, memory: &str| {
            let card = Gpu {
                device_id: DeviceId::Index(0),
                uuid: String::new(),
                model: model.into(),
                memory_total_mib: Some(mib),
                memory_free_mib: None,
                state: GpuState::Free,
                job_id: None,
            };
            Demand { gpu_model: Some(wanted_model.into()), gpu_memory: memory.parse().ok(), ..any.clone() }.suits(&card)
        };
        let (h100, a100) = (("NVIDIA H100 80GB HBM3", 81_559), ("NVIDIA A100-SXM4-40GB", 40_960));
        assert!(suits(h100, "h100", "80GB") && suits(h100, "H100", "80GiB") && !suits(h100, "H100", "94GB"));
        assert!(suits(a100, "A100 40GB", "") && !suits(a100, "A10", "") && !suits(a100, "", "48GB"));
        assert!(suits(("NVIDIA GeForce RTX 4090", 24_564), "rtx4090", "24GB"));
        assert!(!suits(("NVIDIA L40S", 46_068), "L4", "") && !suits(("NVIDIA L40S", 46_068), "L40", ""));
    }
}
