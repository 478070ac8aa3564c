//! What a job asks for, and the checks that need nothing but the request.

use std::{collections::BTreeMap, fmt, marker::PhantomData, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::{BundleId, JobId};
use crate::{AgentId, CapabilityName, Name, RequestId, Seconds, Size, strict::quoted};

const LARGEST_SWEEP: usize = 1000;
const MOST_ATTEMPTS: u32 = 20;

/// The body of `POST /v1/jobs`. `Text` is `String` for formats that hand over any scalar as it was written.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "JobRequest")]
#[serde(deny_unknown_fields, default, expecting = "an object with a `command`")]
#[serde(bound(deserialize = "Text: Deserialize<'de> + Default"))]
#[schemars(bound = "Text: JsonSchema + Default + Serialize")]
pub struct JobRequest<Text = Scalar> {
    /// A list of arguments, or one string for `sh -c`. Required.
    pub command: Option<Command<Text>>,
    /// A label for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Small text files by path. They replace those of the bundle.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    /// A folder from `POST /v1/bundles`.
    #[serde(alias = "bundle_id", skip_serializing_if = "Option::is_none")]
    pub bundle: Option<BundleId>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, Text>,
    /// Python packages, as pip takes them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<String>,
    /// Data folders that the worker must have declared.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Name>,
    /// A conda or venv environment that the worker must have declared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Name>,
    /// Variables that the worker must have declared.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Name>,
    /// 0 unless set.
    #[serde(alias = "gpu_count", skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    /// Of each card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<Size>,
    /// Words of the card's name, such as `H100`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_model: Option<String>,
    /// Default: `docker` with `image`, `memory` or `network: false`, `ssh` with `remote_server`, else the worker's first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<SandboxKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The container's limit: 4 GiB unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Whether the container has a network: not unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<bool>,
    /// One of the worker's SSH hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_server: Option<String>,
    /// `default` unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Name>,
    /// Higher runs first: 0 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<Name>,
    /// For one run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Seconds>,
    /// How long it may wait in its queue: 7 days unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_in: Option<Seconds>,
    /// How many runs may be lost with their worker: 3 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<NonZeroU32>,
    /// Globs of the files to keep. Default: all that the job created or changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<String>>,
    /// Jobs that must succeed first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<JobId>,
    /// One job for each combination of these variables' values.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sweep: BTreeMap<String, Vec<Text>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_fix: Option<AutoFix>,
    /// A repeat with the same key gets the same job. Also the `Idempotency-Key` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<RequestId>,
    /// Deliver the finished job to the sender's own endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<bool>,
    /// For operators: submit as this agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<AgentId>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SandboxKind {
    Local,
    Docker,
    #[serde(alias = "remote")]
    Ssh,
}

/// Text, or a number or boolean exactly as it was written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
#[schemars(extend("type" = ["string", "number", "boolean"]))]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        match json.get().as_bytes() {
            [b'"', ..] => serde_json::from_str(json.get()).map(Self).map_err(de::Error::custom),
            [b'[' | b'{' | b'n', ..] => Err(de::Error::custom("expected text, a number, true or false")),
            _ => Ok(Self(json.get().into())),
        }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Command")]
#[serde(untagged)]
pub enum Command<Text = Scalar> {
    Shell(String),
    Arguments(Vec<Text>),
}

impl Command {
    /// The program and its arguments.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Shell(script) => vec!["sh".into(), "-c".into(), script.clone()],
            Self::Arguments(words) => words.iter().map(|word| word.0.clone()).collect(),
        }
    }
}

impl<'de, Text: Deserialize<'de>> Deserialize<'de> for Command<Text> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrList<Text>(PhantomData<Text>);

        impl<'de, Text: Deserialize<'de>> de::Visitor<'de> for TextOrList<Text> {
            type Value = Command<Text>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of arguments, or one string for `sh -c`")
            }

            fn visit_str<E>(self, script: &str) -> Result<Self::Value, E> {
                Ok(Command::Shell(script.into()))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, words: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(words)).map(Command::Arguments)
            }
        }

        deserializer.deserialize_any(TextOrList(PhantomData))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected true or false, without quotes, or an object with `capability` and `max_attempts`")]
pub enum AutoFix {
    Switch(bool),
    Terms {
        /// `fix_experiment` unless set.
        capability: Option<CapabilityName>,
        /// Runs in all: 5 unless set.
        max_attempts: Option<NonZeroU32>,
    },
}

/// Refuses a path that is not plainly inside the job's folder.
pub fn check_path(path: &str) -> Result<(), String> {
    if path.starts_with('/') || path.split('/').any(|part| part == "..") {
        return Err(format!("the path {} leads out of the job's folder", quoted(path)));
    }
    let is_unusable = path.contains('\0') || path.len() > 2048 || path.split('/').any(|part| part.len() > 255);
    if is_unusable || matches!(path.rsplit('/').next(), Some("" | ".")) {
        return Err(format!("{} is not a file's path", quoted(path)));
    }
    Ok(())
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn check_variable(name: &str, values: &[Scalar]) -> Result<(), String> {
    if !is_variable_name(name) {
        return Err(format!("{} is not a variable's name: use letters, digits and _", quoted(name)));
    }
    if name.starts_with("REACH_") || name.ends_with("_VISIBLE_DEVICES") || name == "CUDA_DEVICE_ORDER" {
        return Err(format!("the variable {name} is the worker's to set; ask for cards with `gpus`"));
    }
    match values.iter().any(|value| value.0.contains('\0')) {
        true => Err(format!("the value of {name} holds a NUL character")),
        false => Ok(()),
    }
}

impl JobRequest {
    pub fn queue(&self) -> Name {
        self.queue.clone().unwrap_or_else(Name::default_queue)
    }

    /// The sandbox that it names, or that its other fields need. `None` leaves the choice to the worker.
    pub fn sandbox(&self) -> Option<SandboxKind> {
        self.sandbox.or(self.implied_sandboxes().next().map(|(_, sandbox)| sandbox))
    }

    /// A limit must never be ignored, so a field that only one sandbox can honour asks for that sandbox.
    fn implied_sandboxes(&self) -> impl Iterator<Item = (&'static str, SandboxKind)> {
        let fields = [
            (self.image.is_some(), "image", SandboxKind::Docker),
            (self.memory.is_some(), "memory", SandboxKind::Docker),
            (self.network == Some(false), "network: false", SandboxKind::Docker),
            (self.remote_server.is_some(), "remote_server", SandboxKind::Ssh),
        ];
        fields.into_iter().filter(|(is_set, ..)| *is_set).map(|(_, field, sandbox)| (field, sandbox))
    }

    /// The fixer's capability and the most runs in all, if auto-fix is on.
    pub fn fixer(&self) -> Option<(&str, u32)> {
        let (capability, runs) = match self.auto_fix.as_ref()? {
            AutoFix::Switch(is_on) => is_on.then_some((None, None))?,
            AutoFix::Terms { capability, max_attempts } => (capability.as_ref(), *max_attempts),
        };
        Some((capability.map_or("fix_experiment", CapabilityName::as_str), runs.map_or(5, NonZeroU32::get)))
    }

    /// How many jobs its sweep makes.
    pub fn combinations(&self) -> usize {
        self.sweep.values().fold(1, |count, values| count.saturating_mul(values.len()))
    }

    /// The variable whose name comes last changes fastest.
    pub fn combination(&self, mut index: usize) -> BTreeMap<String, Scalar> {
        let pick = |(name, values): (&String, &Vec<Scalar>)| {
            let value = values[index % values.len()].clone();
            index /= values.len();
            (name.clone(), value)
        };
        self.sweep.iter().rev().map(pick).collect()
    }

    pub fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        let words = self.command.as_ref().map(Command::words).unwrap_or_default();
        let is_blank = matches!(&self.command, Some(Command::Shell(script)) if script.trim().is_empty());
        require(!is_blank && words.first().is_some_and(|program| !program.is_empty()), "give a `command`")?;
        require(!words.iter().any(|word| word.contains('\0')), "the command holds a NUL character")?;
        self.files.keys().try_for_each(|path| check_path(path))?;
        self.outputs.iter().flatten().try_for_each(|glob| check_path(glob.trim_end_matches('/')))?;
        self.env.iter().try_for_each(|(name, value)| check_variable(name, std::slice::from_ref(value)))?;
        self.sweep.iter().try_for_each(|(name, values)| check_variable(name, values))?;
        require(
            (1..=LARGEST_SWEEP).contains(&self.combinations()),
            &format!("a sweep needs a value for each variable, and makes {LARGEST_SWEEP} jobs at most"),
        )?;
        let is_operand =
            |text: &String| text.starts_with(|first: char| first != '-') && !text.contains(char::is_control);
        require(self.requirements.iter().all(is_operand), "each of `requirements` must name a package, not an option")?;
        require(self.image.iter().all(is_operand), "`image` must name an image")?;
        if let Some((field, needed)) = self.implied_sandboxes().find(|(_, needed)| self.sandbox() != Some(*needed)) {
            return Err(format!("`{field}` works only in the {needed} sandbox"));
        }
        require(
            self.gpus > Some(0) || (self.gpu_memory.is_none() && self.gpu_model.is_none()),
            "`gpu_memory` and `gpu_model` describe cards: also set `gpus` to 1 or more",
        )?;
        require(
            ![self.timeout, self.expires_in].contains(&Some(Seconds::new(0))),
            "`timeout` and `expires_in` must be more than 0",
        )?;
        let runs = self.max_attempts.map(NonZeroU32::get).max(self.fixer().map(|(_, runs)| runs));
        require(runs <= Some(MOST_ATTEMPTS), &format!("`max_attempts` can be {MOST_ATTEMPTS} at most"))
    }
}
