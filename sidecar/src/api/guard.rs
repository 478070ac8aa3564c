//! Who a request is from, and whether a web page sent it.

use std::net::IpAddr;

use http::{header, uri::Authority};
use reach_schemas::{ErrorCode, Result};

use super::{Api, dashboard::SESSION_PREFIX, request::Request};
use crate::access::Principal;

impl Api {
    pub(super) async fn authenticate(&self, request: &Request) -> Result<Principal> {
        if self.require_token && !request.head.headers.contains_key(header::AUTHORIZATION) {
            let message = "This sidecar takes only callers with a token. \
                Send `Authorization: Bearer …`; `reach token ID` prints one.";
            return Err(ErrorCode::TokenRequired.because(message));
        }
        self.identify(request).await
    }

    /// As [`Self::authenticate`], for the routes that never need a token.
    pub(super) async fn identify(&self, request: &Request) -> Result<Principal> {
        match request.bearer()? {
            None => refuse_web_pages(request).map(|()| Principal::Unverified),
            Some(session) if session.starts_with(SESSION_PREFIX) => {
                Box::pin(self.tokens.verify(self.passes.token_of(session)?.expose())).await
            }
            Some(token) => self.tokens.verify(token).await,
        }
    }
}

/// Any page that a user opens can reach loopback, directly or by pointing its own name at it.
fn refuse_web_pages(request: &Request) -> Result<()> {
    let value = |name| request.head.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = value(header::HOST);
    if host.is_some_and(|host| !is_loopback_name(host)) {
        let message = "Without a token, the Host must be localhost or a loopback address. Use one, or send a token.";
        return Err(ErrorCode::OriginNotAllowed.because(message));
    }
    let scheme = if request.peer.uses_tls { "https://" } else { "http://" };
    let other_origin =
        value(header::ORIGIN).is_some_and(|origin| host.is_none() || origin.strip_prefix(scheme) != host);
    let other_site =
        value(const { header::HeaderName::from_static("sec-fetch-site") }).is_some_and(|site| site.ends_with("-site"));
    if other_origin || other_site {
        return Err(ErrorCode::OriginNotAllowed.because("A web page of another origin must send a token."));
    }
    Ok(())
}

fn is_loopback_name(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}
