//! The dashboard's files, and signing in to it with a link that works once.

use std::time::Duration;

use foldhash::HashMap;
use http::header;
use include_dir::{Dir, include_dir};
use parking_lot::Mutex;
use reach_schemas::{ErrorCode, Result, Session, SignIn, strict};
use tokio::time::Instant;

use super::{
    Api,
    request::{Request, too_large},
    response::{self, Response, set_header},
};
use crate::{digest::digest, secret::Secret};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/ui");

/// The page shows other people's text. Nothing in it may load, run or send anything but its own files and the API.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub const SESSION_PREFIX: &str = "session_";
const CODE_LIFETIME: Duration = Duration::from_secs(300);
const SESSION_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
const MOST_PASSES: usize = 1000;

/// Codes and sessions, by their hashes. Each stands for the token that asked for it, and ends with that.
#[derive(Default)]
pub struct Passes(Mutex<HashMap<u128, (Secret, Instant)>>);

impl Passes {
    fn issue(&self, prefix: &str, token: Secret, lifetime: Duration) -> Result<String> {
        let (pass, mut passes) = (Secret::generate(prefix), self.0.lock());
        passes.retain(|_, (_, end)| *end > Instant::now());
        if passes.values().filter(|(other, _)| other.expose() == token.expose()).count() >= MOST_PASSES {
            return Err(ErrorCode::Overloaded.because("This token has too many sessions and unused links."));
        }
        passes.insert(digest(&[pass.expose().as_bytes()]), (token, Instant::now() + lifetime));
        Ok(pass.expose().into())
    }

    pub fn token_of(&self, pass: &str) -> Result<Secret> {
        let found = self
            .0
            .lock()
            .get(&digest(&[pass.as_bytes()]))
            .filter(|(_, end)| *end > Instant::now())
            .map(|(token, _)| token.clone());
        found
            .ok_or_else(|| ErrorCode::BadToken.because("This link or session has ended. `reach ui` prints a new link."))
    }
}

pub fn file(name: &str) -> Result<Response> {
    let name = if name.is_empty() { "index.html" } else { name };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    let file = FILES.get_file(name).ok_or_else(|| ErrorCode::NotFound.because("The dashboard is at /ui."))?;
    let mut response = response::bytes(content_type, file.contents());
    set_header(&mut response, header::CONTENT_SECURITY_POLICY, POLICY);
    set_header(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    set_header(&mut response, header::CACHE_CONTROL, "no-cache");
    Ok(response)
}

impl Api {
    pub(super) fn issue_link(&self, request: &Request) -> Result<Response> {
        let token = request.bearer()?.filter(|token| !token.starts_with(SESSION_PREFIX));
        let token =
            token.ok_or_else(|| ErrorCode::TokenRequired.because("A link signs in as a token's holder: send one."))?;
        Ok(response::json(&SignIn { code: self.passes.issue("code_", token.into(), CODE_LIFETIME)? }))
    }

    pub(super) fn sign_out(&self, request: &Request) -> Result<Response> {
        let session = request.bearer()?.ok_or_else(|| ErrorCode::TokenRequired.because("Send the session to end."))?;
        self.passes.0.lock().remove(&digest(&[session.as_bytes()]));
        Ok(response::no_content())
    }

    pub(super) async fn sign_in(&self, request: &mut Request) -> Result<Response> {
        let body = request.body(1024, || too_large("The request", 1024)).await?;
        let SignIn { code } = strict::from_json(&body)
            .map_err(|cause| ErrorCode::BadRequest.because(format!("The request is not valid: {cause}")))?;
        let token = self.passes.token_of(if code.starts_with(SESSION_PREFIX) { "" } else { &code })?;
        self.passes.0.lock().remove(&digest(&[code.as_bytes()]));
        Ok(response::json(&Session { token: self.passes.issue(SESSION_PREFIX, token, SESSION_LIFETIME)? }))
    }
}
