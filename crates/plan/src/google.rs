//! How to reach Google's APIs, and as whom.

use std::path::PathBuf;

use crate::options::{GOOGLE_METADATA_URL, GOOGLE_TOKEN_URL};
use crate::parse;
use crate::proxy::Proxy;
use crate::settings::Reader;

pub const KEY_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";

#[derive(Clone, Debug)]
pub struct Settings {
    pub key_file: Option<PathBuf>,
    pub token_url: Option<String>,
    pub metadata_url: String,
    pub proxy: Option<Proxy>,
    /// A PEM file to trust as well, for a proxy that opens TLS.
    pub proxy_authorities: Option<String>,
}

impl Settings {
    pub(crate) fn read(reader: &mut Reader) -> Self {
        let by_convention =
            reader.env().get("GCE_METADATA_HOST").filter(|_| !reader.has(GOOGLE_METADATA_URL));
        let metadata_url = by_convention
            .map_or_else(|| reader.value(GOOGLE_METADATA_URL, parse::url), |host| format!("http://{host}"));
        let proxy = Proxy::read(reader, &metadata_url);
        Self {
            key_file: reader.env().get(KEY_VARIABLE).map(PathBuf::from),
            token_url: reader.get(GOOGLE_TOKEN_URL, parse::url),
            proxy_authorities: proxy.as_ref().and(reader.env().get("SSL_CERT_FILE")).map(String::from),
            metadata_url,
            proxy,
        }
    }
}
