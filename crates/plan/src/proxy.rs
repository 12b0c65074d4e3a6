//! `--proxy`. The usual `HTTPS_PROXY` is not heeded, as it is often set for the trainers' sake alone.

use http::Uri;

use crate::options::PROXY;
use crate::settings::Reader;

/// Where AWS's credentials come from, if not from its usual address, which has no TLS.
const AWS_METADATA: [&str; 2] = ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

#[derive(Clone, Debug)]
pub struct Proxy {
    pub url: String,
    /// The hosts to dial directly, as `NO_PROXY` lists them.
    pub exceptions: String,
}

impl Proxy {
    /// A metadata server answers for whoever dials it, so none is ever asked through the proxy.
    pub(crate) fn read(reader: &mut Reader, google_metadata_url: &str) -> Option<Self> {
        let env = reader.env();
        let url = reader.get(PROXY, |url| Ok(url.to_owned()))?;
        if !url.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some("http")) {
            // The value is not quoted, since it may hold a password.
            reader.mistake("--proxy must be such as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT");
        }
        let metadata = AWS_METADATA.iter().filter_map(|name| env.get(name)).chain([google_metadata_url]);
        let metadata = metadata
            .filter_map(|url| Some(url.parse::<Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned()));
        let listed = env.get("NO_PROXY").or(env.get("no_proxy")).map(String::from);
        Some(Self { url, exceptions: Vec::from_iter(listed.into_iter().chain(metadata)).join(",") })
    }
}
