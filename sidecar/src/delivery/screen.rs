//! Whether a manifest accepts a call, and under which capability.
//!
//! The caller's sidecar asks in order to choose; the agent's sidecar asks again, and its answer counts.

use reach_schemas::{Capability, CapabilityName, ErrorCode, Manifest, Result};

use crate::{
    access::scope,
    call::{Envelope, Payload},
};

pub fn screen<'m>(
    manifest: &'m Manifest,
    named: Option<&CapabilityName>,
    envelope: &Envelope,
    payload: &Payload,
) -> Result<Option<&'m Capability>> {
    let permits = |capability| scope::permits(manifest, capability, &envelope.sender);
    let capability = match select(manifest, named, payload) {
        Ok(capability) if permits(capability) => capability,
        Ok(capability) => return Err(scope::refusal(manifest, capability, &envelope.sender)),
        Err(unclear) if permits(None) || manifest.capabilities.iter().any(|each| permits(Some(each))) => {
            return Err(unclear);
        }
        Err(_) => return Err(scope::refusal(manifest, None, &envelope.sender)),
    };
    if let Some(other) = also_named(manifest, capability, payload).find(|other| !permits(Some(other))) {
        let mut refusal = scope::refusal(manifest, Some(other), &envelope.sender);
        refusal.message = format!("payload.task names \"{}\". {}", other.name, refusal.message);
        return Err(refusal);
    }
    envelope.context.check(&manifest.agent)?;
    Ok(capability)
}

/// The other capabilities that the payload's `task` names. An agent that acts on it would run one of those, so the
/// call must pass their rules too.
pub fn also_named<'a>(
    manifest: &'a Manifest,
    chosen: Option<&'a Capability>,
    payload: &'a Payload,
) -> impl Iterator<Item = &'a Capability> {
    let named = has_separate_rules(manifest).then(|| &payload.tasks().named).into_iter().flatten();
    let offered = named.filter_map(|task| manifest.capability(task));
    offered.filter(move |other| chosen.is_none_or(|chosen| chosen.name != other.name))
}

fn has_separate_rules(manifest: &Manifest) -> bool {
    let has_own_rule = |capability: &Capability| capability.callers.is_some() || capability.input_schema.is_some();
    manifest.capabilities.len() > 1
        && (manifest.allow_scope.capabilities.is_some() || manifest.capabilities.iter().any(has_own_rule))
}

fn select<'m>(
    manifest: &'m Manifest,
    named: Option<&CapabilityName>,
    payload: &Payload,
) -> Result<Option<&'m Capability>> {
    let agent = &manifest.agent.id;
    let exposed = || manifest.capabilities.iter().filter(|capability| manifest.allow_scope.exposes(&capability.name));
    let on_offer = || exposed().map(|capability| capability.name.as_str()).collect::<Vec<_>>().join(", ");
    let in_payload = || payload.tasks().named.iter().filter_map(|task| manifest.capability(task));

    let chosen = match (named, manifest.capabilities.as_slice()) {
        (Some(name), _) => Some(manifest.capability(name.as_str()).ok_or_else(|| {
            ErrorCode::NoProvider
                .because(format!("Agent \"{agent}\" does not offer \"{name}\". It offers: [{}].", on_offer()))
        })?),
        (None, [] | [_]) => manifest.capabilities.first(),
        (None, _) => in_payload().next().or_else(|| exposed().next().filter(|_| exposed().count() == 1)),
    };
    if !has_separate_rules(manifest) {
        return Ok(chosen);
    }
    let Some(chosen) = chosen else {
        let message =
            format!("Agent \"{agent}\" has rules for each capability. Set `capability` to one of: [{}].", on_offer());
        return Err(ErrorCode::CapabilityRequired.because(message));
    };
    if payload.tasks().unclear {
        let message =
            format!("The payload is malformed JSON, so its `task` cannot be checked against the rules of \"{agent}\".");
        return Err(ErrorCode::PayloadInvalid.because(message));
    }
    Ok(Some(chosen))
}
