//! A call's bytes, and the one thing that is ever read from them: `task`.

use std::{fmt, sync::OnceLock};

use bytes::Bytes;
use serde::{
    Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::work::sized_work;

#[derive(Clone)]
pub struct Payload {
    pub bytes: Bytes,
    tasks: OnceLock<Tasks>,
}

/// What a payload's top-level `task` says.
#[derive(Clone, Default)]
pub struct Tasks {
    /// Every value given, since JSON parsers disagree on which of a repeated key counts.
    pub named: Vec<String>,
    /// It starts like an object and then is not JSON, so a laxer parser might find another `task` in it.
    pub unclear: bool,
}

impl Payload {
    pub async fn new(bytes: Bytes) -> Self {
        let mut tasks = OnceLock::new();
        // Most calls never need the scan. For a large body, finding that out late would stall the others.
        if bytes.len() > 1 << 20 {
            let bytes = bytes.clone();
            tasks = sized_work(bytes.len(), move || scan(&bytes)).await.into();
        }
        Self { bytes, tasks }
    }

    pub fn tasks(&self) -> &Tasks {
        self.tasks.get_or_init(|| scan(&self.bytes))
    }
}

fn scan(json: &[u8]) -> Tasks {
    struct TaskValues<'a>(&'a mut Vec<String>);

    impl<'de> Visitor<'de> for TaskValues<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
            while let Some(key) = fields.next_key::<String>()? {
                if key == "task" {
                    self.0.extend(serde_json::from_str::<String>(fields.next_value::<&RawValue>()?.get()));
                } else {
                    fields.next_value::<IgnoredAny>()?;
                }
            }
            Ok(())
        }
    }

    let mut tasks = Tasks::default();
    // Skips what white space and byte order marks consist of, in any Unicode encoding.
    if json.iter().find(|byte| byte.is_ascii_graphic()) == Some(&b'{') {
        let mut parser = serde_json::Deserializer::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json));
        tasks.unclear = parser.deserialize_map(TaskValues(&mut tasks.named)).is_err();
    }
    tasks
}
