//! Who is calling, and what they may do.

mod endpoints;
mod identity;
pub mod scope;
mod tokens;

pub use endpoints::{AllowedEndpoint, EndpointPolicy, Provenance};
pub use identity::{Principal, Sender, Trust};
pub use tokens::{Grant, Tokens};
