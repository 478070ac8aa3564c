//! Property tests of the parsers and wire formats: what is written reads back, and no input panics.

use std::{borrow::Cow, fmt::Debug, fmt::Display, str::FromStr, time::Duration};

use bytes::Bytes;
use proptest::{collection::vec, prelude::*, sample::Index};
use reach_schemas::{
    AgentId, CallRequest, CallerPattern, JobRequest, Manifest, RateLimit, Seconds, Size, TaskId, Timestamp, as_name,
    strict,
};
use serde_json::{Value, json};

use crate::{
    access::{AllowedEndpoint, Principal},
    bus::Invitation,
    call::{Context, Envelope, Payload, TraceParent, a2a::Progress},
    delivery::wire::{self, CallHead, Frame},
    document::from_yaml,
    folders::FrontMatter,
    registry::InstanceId,
    stored,
    tasks::{Cursor, Task},
    worker::{Mount, Server},
};

/// Made of what the parsers look for, since random letters would be refused at once.
fn near_miss() -> impl Strategy<Value = String> {
    let piece =
        prop_oneof!["[0-9]{1,21}", "[-+.:/@*=, \\[\\]{}\"'#\r\n]", "[a-fqsé文]", "s|min|GB|KiB|ro|e|---|name: "];
    vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

fn document() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<i64>().prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
        near_miss().prop_map(Value::from)
    ];
    let key = "name|id|agent|capabilities|allow_scope|callers|rate_limit|ttl|task|target|timeout|command|sweep|gpus|env|files";
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), vec((key, inner), 0..4).prop_map(Value::from_iter)]
    })
}

/// Some bytes changed, and perhaps the end cut off.
fn damage() -> impl Strategy<Value = (Vec<(Index, u8)>, Option<Index>)> {
    (vec(any::<(Index, u8)>(), 0..4), any::<Option<Index>>())
}

fn damaged(whole: &[u8], (changes, cut): &(Vec<(Index, u8)>, Option<Index>)) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes.truncate(cut.map_or(whole.len(), |cut| cut.index(whole.len())));
    bytes
}

fn context() -> impl Strategy<Value = Context> {
    (any::<u128>(), vec("[a-z][a-z0-9.-]{0,20}[a-z]", 0..8)).prop_map(|(trace, chain)| {
        let agents = chain.iter().filter_map(|id| id.parse::<AgentId>().ok());
        agents.fold(Context::root(trace.into()), |context, agent| context.entering(&agent))
    })
}

/// If it parses, then what it prints parses to what prints the same.
fn is_stable<T: FromStr<Err: Debug> + Display>(text: &str) -> bool {
    let Ok(printed) = text.parse::<T>().map(|value| value.to_string()) else { return true };
    printed.parse::<T>().unwrap().to_string() == printed
}

proptest! {
    #[test]
    fn short_texts_parse_to_what_they_print_or_are_refused(text in near_miss()) {
        prop_assert!(is_stable::<Seconds>(&text) && is_stable::<Size>(&text) && is_stable::<Timestamp>(&text));
        prop_assert!(is_stable::<AgentId>(&text) && is_stable::<TaskId>(&text) && is_stable::<Cursor>(&text));
        prop_assert!(as_name(&text).parse::<AgentId>().is_ok());
        let _ = (text.parse::<Mount>(), text.parse::<Server>(), text.parse::<AllowedEndpoint>(), text.parse::<TraceParent>());
        let _ = (CallerPattern::try_from(text.clone()), RateLimit::try_from(text.clone()), FrontMatter::read(&format!("---\n{text}\n---")));
    }

    #[test]
    fn values_read_back(millis in 0..366 * 86_400_000_u64, bytes in 1..1_u64 << 50, trace in 1..u128::MAX, span in 1..u64::MAX, sampled: bool) {
        let (time, parent) = (Seconds(Duration::from_millis(millis)), TraceParent { trace, span, sampled });
        prop_assert_eq!(time.to_string().parse(), Ok(time));
        prop_assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        prop_assert_eq!(parent.to_string().parse(), Ok(parent));
        prop_assert_eq!(TaskId(trace).to_string().parse(), Ok(TaskId(trace)));
    }

    #[test]
    fn a_document_means_the_same_as_json_and_as_yaml(document in document(), damage in damage()) {
        let json = document.to_string();
        prop_assert_eq!(from_yaml::<Value>(&json), Ok(document.clone()));
        if let Ok(manifest) = Manifest::from_value(document) {
            prop_assert_eq!(Manifest::from_value(json!(manifest)), Ok(manifest));
        }
        for text in [damaged(json.as_bytes(), &damage), json.into_bytes()] {
            let _ = (strict::from_json::<JobRequest>(&text), strict::from_json::<CallRequest>(&text), Manifest::parse_json(&text));
            let _ = (from_yaml::<JobRequest>(&String::from_utf8_lossy(&text)), Progress::of_lines(&text));
        }
    }

    #[test]
    fn a_payloads_task_is_the_one_that_a_full_parser_finds(document in document()) {
        let payload = futures_util::FutureExt::now_or_never(Payload::new(document.to_string().into())).unwrap();
        prop_assert_eq!(payload.tasks().named.first().map(String::as_str), document["task"].as_str());
    }

    #[test]
    fn a_context_reads_back_and_a_damaged_one_is_refused_or_usable(context in context(), damage in damage()) {
        let header = context.to_header();
        prop_assert_eq!(&Context::from_header(header.as_bytes()).unwrap().to_header(), &header);
        let packed = damaged(&postcard::to_stdvec(&context).unwrap(), &damage);
        if let Ok(mut other) = postcard::from_bytes::<Context>(&packed) {
            let _ = other.extend(&mut CallRequest::default());
            other.entering(&"a".parse().unwrap()).trace_parent(1).to_string();
        }
        let _ = Context::from_header(&damaged(header.as_bytes(), &damage));
    }

    #[test]
    fn a_frame_reads_back_with_its_body(context in context(), body: Vec<u8>, number: u32, damage in damage()) {
        let (sender, request_id) = (Principal::Operator.sender(None), 1.into());
        let call = CallHead {
            agent: "a".parse().unwrap(),
            instance: InstanceId(number.into()),
            capability: None,
            envelope: Cow::Owned(Envelope { call: 1, sender, request_id, content_type: None, context }),
            terms: None,
            only_if_free: false,
            length: body.len() as u64,
            timeout: Duration::from_millis(number.into()),
            sent_at: std::time::UNIX_EPOCH,
        };
        for frame in [Frame::Call(call), Frame::Chunk(number), Frame::End(number), Frame::Want(number), Frame::Follow(true), Frame::Failed] {
            let head = postcard::to_stdvec(&frame).unwrap();
            let message = Bytes::from([&head[..], &body].concat());
            let (read, rest) = wire::decode(message.clone()).ok().unwrap();
            prop_assert_eq!((postcard::to_stdvec(&read).unwrap(), &rest[..]), (head, &body[..]));
            let _ = wire::decode(damaged(&message, &damage).into());
        }
    }

    #[test]
    fn a_join_string_survives_wrapping_and_never_a_cut(pin: [u8; 32], addresses in vec(near_miss(), 0..3), at: Index) {
        let server = crate::bus::Access { addresses: addresses.clone(), password: "word".into(), pin, mesh: None };
        let text = Invitation { user: "laptop".into(), server }.to_text();
        let (start, end) = text.expose().split_at(at.index(text.expose().len()));
        let read = Invitation::parse(&format!("{start}\r\n {end}").as_str().into()).unwrap();
        prop_assert_eq!((read.server.pin, read.server.addresses), (pin, addresses));
        prop_assert!(Invitation::parse(&start.into()).is_err());
    }

    #[test]
    fn a_damaged_record_is_refused_or_can_be_shown(damage in damage()) {
        let whole = include_bytes!("../../tests/formats/task-1.bin");
        prop_assert!(stored::unpack::<Task>(whole).is_some());
        let _ = stored::unpack::<Task>(&damaged(whole, &damage)).map(|task| task.summary());
    }
}
