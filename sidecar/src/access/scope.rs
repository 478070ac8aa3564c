//! Allow-lists.

use reach_schemas::{Capability, Error, ErrorCode, Manifest};

use super::{Sender, Trust};

/// Whether `sender` may call `capability`, or the agent without naming one.
pub fn permits(manifest: &Manifest, capability: Option<&Capability>, sender: &Sender) -> bool {
    if sender.trust == Trust::Operator {
        return true;
    }
    if capability.is_some_and(|capability| !manifest.allow_scope.exposes(&capability.name)) {
        return false;
    }
    match capability.and_then(|capability| capability.callers.as_ref()).or(manifest.allow_scope.callers.as_ref()) {
        None => true,
        Some(callers) => {
            sender.is_verified() && sender.id.as_ref().is_some_and(|id| callers.iter().any(|caller| caller.matches(id)))
        }
    }
}

/// The error for a call that [`permits`] refused.
pub fn refusal(manifest: &Manifest, capability: Option<&Capability>, sender: &Sender) -> Error {
    let what = capability.map(|capability| format!("\"{}\" of ", capability.name)).unwrap_or_default();
    let next_step = match (capability, sender.trust) {
        (Some(hidden), _) if !manifest.allow_scope.exposes(&hidden.name) => {
            "Its allow_scope does not offer that capability."
        }
        (_, Trust::Unverified) => "It takes verified callers only: send a token as `Authorization: Bearer …`.",
        _ => "Ask its owner to add this caller to its allow-list.",
    };
    let message = format!("\"{}\" may not call {what}agent \"{}\". {next_step}", sender.name(), manifest.agent.id);
    ErrorCode::CallerNotAllowed.because(message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_admit_only_verified_callers_on_them() {
        let manifest = Manifest::from_value(json!({
            "name": "a",
            "capabilities": ["shared", "hidden", {"name": "own", "callers": ["guest"]}],
            "allow_scope": {"callers": ["team-*"], "capabilities": ["shared", "own"]},
        }))
        .unwrap();
        let may = |id: &str, trust, capability| {
            permits(&manifest, manifest.capability(capability), &Sender { id: id.parse().ok(), trust })
        };
        assert!(may("team-x", Trust::Agent, "shared") && may("guest", Trust::Agent, "own"));
        assert!(!may("team-x", Trust::Unverified, "shared") && !may("guest", Trust::Agent, "shared"));
        assert!(!may("team-x", Trust::Agent, "own") && !may("team-x", Trust::Agent, "hidden"));
        assert!(may("", Trust::Operator, "hidden"));
    }
}
