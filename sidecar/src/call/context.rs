//! The call chain, which is how loops are refused, and the headers that carry it.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use reach_schemas::{Agent, AgentId, CallRequest, ErrorCode, Result, TraceId};
use serde::{Deserialize, Serialize};

use crate::{bus::ServerTime, digest::digest, telemetry::spans};

const DEFAULT_MAX_HOPS: u32 = 8;
const HIGHEST_MAX_HOPS: u32 = 32;
const DEFAULT_MAX_CALLS: u32 = 1000;
const HEADER_VERSION: &str = "1.";

/// Where in its tree a call stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub trace_id: TraceId,
    pub sampled: bool,
    /// The span that its sender was in, by `traceparent` or by the call that it serves.
    pub outer_span: Option<u64>,
    /// Whether the tree's first sender had a token.
    pub is_verified: bool,
    /// The agents so far, from the first sender on.
    pub chain: Vec<AgentId>,
    /// The calls that led here.
    pub hops: u32,
    pub max_hops: u32,
    /// The budget that the call counts against. One trace can hold several trees. The upper half is [`Self::owner`].
    pub tree: u64,
    pub max_calls: u32,
    /// The call that its sender is serving, and when that must end.
    pub parent: Option<u64>,
    pub deadline: Option<ServerTime>,
}

impl Context {
    pub fn root(trace_id: TraceId) -> Self {
        Self {
            trace_id,
            sampled: false,
            outer_span: None,
            is_verified: false,
            chain: Vec::new(),
            hops: 0,
            max_hops: DEFAULT_MAX_HOPS,
            tree: rand::random(),
            max_calls: DEFAULT_MAX_CALLS,
            parent: None,
            deadline: None,
        }
    }

    /// Tells apart the traces of callers who chose the same id.
    pub fn owner(&self) -> u32 {
        (self.tree >> 32) as u32
    }

    pub fn set_owner(&mut self, owner: u32) {
        self.tree = u64::from(owner) << 32 | self.tree & u64::from(u32::MAX);
    }

    pub fn is_nested(&self) -> bool {
        self.hops > 0 || self.parent.is_some()
    }

    /// Adds what the caller says of the chain. That can only tighten the rules of a nested call.
    pub fn extend(&mut self, fields: &mut CallRequest<()>) -> Result<()> {
        let (visited, CallRequest { hops, max_hops, max_calls, .. }) =
            (fields.visited_agents.take().map(|list| list.0).unwrap_or_default(), &*fields);
        if max_hops.is_some_and(|limit| !(1..=HIGHEST_MAX_HOPS).contains(&limit)) {
            return Err(ErrorCode::BadRequest.because(format!("max_hops must be 1 to {HIGHEST_MAX_HOPS}.")));
        }
        let had_context = self.is_nested();
        self.hops = self.hops.max(hops.unwrap_or(0)).max(visited.len().saturating_sub(1) as u32);
        let limit = |given: Option<u32>, inherited: u32| {
            given.map_or(inherited, |given| if had_context { given.min(inherited) } else { given })
        };
        (self.max_hops, self.max_calls) =
            (limit(*max_hops, self.max_hops), limit(max_calls.map(Into::into), self.max_calls));
        if self.is_nested() && !had_context {
            // With the chain in fields, the trace is all that the calls of one tree have in common.
            self.tree = digest(&[self.trace_id.as_str().as_bytes()]) as u64;
        }
        // A longer list has used up every hop already.
        let known = self.chain.clone();
        self.chain
            .extend(visited.into_iter().take(HIGHEST_MAX_HOPS as usize + 1).filter(|agent| !known.contains(agent)));
        Ok(())
    }

    pub fn sent_by(&mut self, sender: &AgentId) {
        if self.chain.last() != Some(sender) {
            self.chain.push(sender.clone());
        }
    }

    /// Whether the next hop may go to `agent`.
    pub fn check(&self, agent: &Agent) -> Result<()> {
        let refused = |code: ErrorCode, why: String| {
            let chain = self.entering(&agent.id).chain;
            let message = format!("{why}: {}. Answer with what you have instead of calling on.", chain.join(" -> "));
            Err(code.because(message).with(|facts| facts.chain = Some(chain)))
        };
        if !agent.reentrant && self.chain.contains(&agent.id) {
            return refused(ErrorCode::LoopDetected, format!("Agent \"{}\" is already on this call chain", agent.id));
        }
        if self.hops >= self.max_hops {
            return refused(ErrorCode::TooManyHops, format!("This call chain has used its {} hops", self.max_hops));
        }
        Ok(())
    }

    /// The context in which `agent` serves this call.
    pub fn entering(&self, agent: &AgentId) -> Self {
        let chain = self.chain.iter().chain([agent]).cloned().collect();
        Self { chain, hops: self.hops.saturating_add(1), trace_id: self.trace_id.clone(), ..*self }
    }

    /// The value of `Reach-Context`, which is opaque to agents.
    pub fn to_header(&self) -> String {
        let packed = postcard::to_extend(self, Vec::with_capacity(128)).unwrap_or_default();
        let mut header = String::with_capacity(HEADER_VERSION.len() + packed.len() * 4 / 3 + 4) + HEADER_VERSION;
        BASE64_URL_SAFE_NO_PAD.encode_string(packed, &mut header);
        header
    }

    pub fn from_header(header: &[u8]) -> Result<Self> {
        let packed =
            header.strip_prefix(HEADER_VERSION.as_bytes()).and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok());
        let context = packed.and_then(|packed| postcard::from_bytes::<Self>(&packed).ok());
        // Each hop adds its target, and at most its sender.
        context.filter(|context| context.chain.len() <= 3 * HIGHEST_MAX_HOPS as usize + 1).ok_or_else(|| {
            ErrorCode::BadRequest.because("The Reach-Context header is damaged. Pass it on exactly as it was received.")
        })
    }

    /// Joins the trace that the sender's `traceparent` names. For a first call, that also decides on sampling.
    pub fn join(&mut self, given: Option<TraceParent>) {
        let given = given.filter(|given| given.trace == self.trace_parent(0).trace);
        self.outer_span = given.map(|given| given.span).or(self.outer_span);
        if self.parent.is_none() {
            self.sampled =
                spans::is_sampled(|| self.trace_parent(0).trace, given.map(|given| (given.span, given.sampled)));
        }
    }

    pub fn trace_parent(&self, span: u64) -> TraceParent {
        let id = self.trace_id.as_str();
        let own_bits = u128::from_str_radix(id, 16).ok().filter(|bits| id.len() == 32 && *bits != 0);
        TraceParent { trace: own_bits.unwrap_or_else(|| digest(&[id.as_bytes()])), span, sampled: self.sampled }
    }
}

/// The W3C `traceparent` header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceParent {
    pub trace: u128,
    pub span: u64,
    pub sampled: bool,
}

impl FromStr for TraceParent {
    type Err = ();

    fn from_str(header: &str) -> Result<Self, ()> {
        let mut fields = header.split('-');
        let mut hex = |digits: usize| {
            let field = fields.next().filter(|field| field.len() == digits).ok_or(())?;
            u128::from_str_radix(field, 16).map_err(drop)
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        (version != 0xff && trace != 0 && span != 0).then_some(Self { trace, span, sampled: flags & 1 == 1 }).ok_or(())
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-0{}", self.trace, self.span, u8::from(self.sampled))
    }
}

#[cfg(test)]
mod tests {
    use reach_schemas::Manifest;
    use serde_json::json;

    use super::*;

    fn agent(id: &str, reentrant: bool) -> Agent {
        Manifest::from_value(json!({"id": id, "reentrant": reentrant})).unwrap().agent
    }

    #[test]
    fn the_ninth_hop_is_refused_even_for_a_reentrant_agent() {
        let (again, mut context) = (agent("again", true), Context::root(1.into()));
        for _ in 0..8 {
            context.check(&again).unwrap();
            context = Context::from_header(context.entering(&again.id).to_header().as_bytes()).unwrap();
        }
        assert_eq!(context.check(&again).unwrap_err().code, ErrorCode::TooManyHops);
    }

    #[test]
    fn only_a_first_call_can_raise_the_limit() {
        let mut first = Context::root(1.into());
        first.extend(&mut CallRequest { max_hops: Some(12), ..Default::default() }).unwrap();
        let mut nested = first.entering(&agent("a", false).id);
        nested
            .extend(&mut CallRequest {
                hops: Some(0),
                max_hops: Some(20),
                max_calls: 5000.try_into().ok(),
                ..Default::default()
            })
            .unwrap();
        assert_eq!((nested.hops, nested.max_hops, nested.max_calls), (1, 12, 1000));
    }

    #[test]
    fn trace_parents_round_trip_and_nonsense_is_ignored() {
        let header = "00-000000000000000000000000000000ab-00000000000000cd-01";
        assert_eq!(header.parse::<TraceParent>().unwrap().to_string(), header);
        for bad in ["", "00-ab-cd-01", &header.replace("ab", "00"), &header.replace("cd", "zz")] {
            assert!(bad.parse::<TraceParent>().is_err(), "{bad}");
        }
    }
}
