//! The way to a standalone coordinator: through Kubernetes' API server, or straight to its gRPC port.

use std::fmt;
use std::time::Duration;

use clap::Arg;
use paceline_model::{DEFAULT_PORT, HistoryQuery, JobEvent, Listing, NodeReport, Record, limits, text};
use paceline_plan::address::HostPort;
use paceline_plan::settings::{Reader, Setting};
use paceline_plan::{options, settings};
use paceline_proto::v1;
use paceline_proto::v1::coordinator_client::CoordinatorClient;
use paceline_support::credentials::Credentials;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::cluster::{Cluster, Destination, Proxy, Service};

const PATIENCE: Duration = Duration::from_secs(20);

settings!(SETTINGS {
    COORDINATOR: "coordinator" "HOST[:PORT]", "The coordinator's Service, as NAME.NAMESPACE.svc, or any other address to connect to directly [default: the chart's, or with no kubeconfig the one on this host]";
});

/// What the user has said of the coordinator.
#[derive(Clone)]
pub(crate) struct Whereabouts {
    destination: Destination,
    address: Option<HostPort>,
    credentials: Credentials,
}

pub(crate) enum Source {
    Proxy(Proxy),
    Direct(HostPort, Box<Credentials>),
}

impl Whereabouts {
    pub(crate) fn args() -> impl Iterator<Item = Arg> {
        let key = options::TOKEN_FILE.arg().help(
            "File with the namespace's key, the job's token or the master key; or put it in PACELINE_TOKEN [default: from the cluster's Secret]",
        );
        let tls = [options::TLS_CERT, options::TLS_KEY].iter().chain(options::DIALING);
        SETTINGS.iter().chain(tls).map(Setting::arg).chain([key])
    }

    pub(crate) fn read(reader: &mut Reader) -> Self {
        Self {
            destination: Destination::read(reader),
            address: reader.get(COORDINATOR, |text| HostPort::parse(text, DEFAULT_PORT)),
            credentials: Credentials::read(reader),
        }
    }

    pub(super) fn names_a_namespace(&self) -> bool {
        self.destination.namespace.is_some()
    }

    /// With the namespace to ask about. `named` is one that came with a job's name.
    pub(super) async fn find(
        &self,
        named: Option<&str>,
        is_everywhere: bool,
    ) -> Result<(Source, Option<String>), String> {
        let given = named.map(String::from).or(self.destination.namespace.clone().filter(|_| !is_everywhere));
        if self.is_direct() {
            return Ok((self.direct(), given));
        }
        let cluster = Cluster::connect(&self.destination).await?;
        let namespace = given.or((!is_everywhere).then(|| cluster.namespace().into()));
        let source =
            self.on(&cluster.in_namespace(namespace.as_deref().unwrap_or_default()), &Value::Null).await?;
        Ok((source, namespace))
    }

    fn is_direct(&self) -> bool {
        self.address
            .as_ref()
            .map_or(!self.destination.is_known(), |it| Service::named(&it.host, "").is_none())
    }

    pub(super) fn direct(&self) -> Source {
        let here = HostPort { host: "localhost".into(), port: DEFAULT_PORT };
        Source::Direct(self.address.clone().unwrap_or(here), self.credentials.clone().into())
    }

    /// For the jobs of the cluster's namespace, or of all. `workload` may say where its coordinator is.
    pub(crate) async fn on(&self, cluster: &Cluster, workload: &Value) -> Result<Source, String> {
        if self.is_direct() {
            return Ok(self.direct());
        }
        let service = self.address.as_ref().and_then(|it| Service::named(&it.host, cluster.namespace()));
        let token = self.credentials.token.as_ref().map(|it| it.expose().to_owned());
        cluster.proxy(service, token, workload).await.map(Source::Proxy)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxy(proxy) => write!(f, "the coordinator {}", proxy.service),
            Self::Direct(address, _) => write!(f, "the coordinator {address}"),
        }
    }
}

type Reply = Result<tonic::Response<v1::Listing>, tonic::Status>;

impl Source {
    pub(crate) async fn records(&self, query: HistoryQuery) -> Result<Listing<Record>, String> {
        self.ask(("history.json", json!(query)), async |mut client, credentials| {
            client.list_history(credentials.request("", query.into())).await
        })
        .await
    }

    pub(super) async fn nodes(&self, query: HistoryQuery) -> Result<Listing<NodeReport>, String> {
        self.ask(("nodes.json", json!(query)), async |mut client, credentials| {
            client.list_nodes(credentials.request("", query.into())).await
        })
        .await
    }

    pub(super) async fn events(&self, after: u64) -> Result<Listing<JobEvent>, String> {
        self.call(async |mut client, credentials| {
            client.list_events(credentials.request("", v1::ListEventsRequest { after })).await
        })
        .await
    }

    /// `None` if the coordinator has no such job now.
    pub(crate) async fn status(
        &self,
        job: &str,
        detail: paceline_model::Detail,
    ) -> Result<Option<Box<paceline_model::JobStatus>>, String> {
        let request = v1::GetStatusRequest::from(detail);
        let query = json!({"job": job, "brief": request.brief, "machine": request.machine});
        self.ask(("status.json", query), async |mut client, credentials| {
            match client.get_status(credentials.request(job, request)).await {
                Err(status) if status.code() == tonic::Code::NotFound => {
                    Ok(v1::Listing { json: "null".into() }.into())
                }
                reply => Ok(reply?.map(|it| v1::Listing { json: it.json })),
            }
        })
        .await
    }

    /// The same question, for each of the two ways.
    async fn ask<T: DeserializeOwned>(
        &self,
        (path, query): (&str, Value),
        call: impl AsyncFnOnce(CoordinatorClient<Channel>, &Credentials) -> Reply,
    ) -> Result<T, String> {
        match self {
            Self::Proxy(proxy) => self.read(proxy.get(path, &query)).await,
            Self::Direct(..) => self.call(call).await,
        }
    }

    async fn call<T: DeserializeOwned>(
        &self,
        call: impl AsyncFnOnce(CoordinatorClient<Channel>, &Credentials) -> Reply,
    ) -> Result<T, String> {
        self.read(async {
            let Self::Direct(address, credentials) = self else {
                return Err("that needs its gRPC port".into());
            };
            let channel =
                credentials.endpoint(address)?.connect().await.map_err(|error| text::explain(&error))?;
            let client = CoordinatorClient::new(channel).max_decoding_message_size(limits::REPLY_BYTES);
            match call(client, credentials).await {
                Ok(reply) => Ok(reply.into_inner().json),
                Err(status) if status.code() == tonic::Code::Unimplemented => {
                    Err("it is of a release that keeps no history".into())
                }
                Err(status) => Err(status.message().into()),
            }
        })
        .await
    }

    async fn read<T: DeserializeOwned>(
        &self,
        answer: impl Future<Output = Result<String, String>>,
    ) -> Result<T, String> {
        let json = tokio::time::timeout(PATIENCE, answer).await.unwrap_or(Err("it does not answer".into()));
        let value = json.and_then(|it| {
            serde_json::from_str(&it).map_err(|error| format!("its answer cannot be read: {error}"))
        });
        value.map_err(|why| format!("cannot ask {self}: {}", text::line(&why, limits::LINE_BYTES)))
    }
}
