//! The load generator for the benchmarks. It answers each line on its input with a number.
//!
//! `swarm agents N ADDR` plays N agents. `swarm bare N ADDR` is the least that a gRPC server could do for them.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stdout)]

use std::pin::Pin;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use paceline_agent::Swarm;
use paceline_proto::v1::coordinator_server::{Coordinator, CoordinatorServer};
use paceline_proto::v1::{self, Directive, Report};
use paceline_support::{console, listener};
use tokio::sync::{mpsc, watch};
use tokio_stream::Stream;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

fn main() -> ExitCode {
    let [_, role, size, address] = &*Vec::from_iter(std::env::args()) else {
        panic!("usage: swarm agents|bare N ADDR")
    };
    let (sender, words) = mpsc::unbounded_channel();
    std::thread::spawn(move || std::io::stdin().lines().for_each(|line| sender.send(line.unwrap()).unwrap()));
    console::block_on(async {
        match &**role {
            "agents" => agents(size.parse().unwrap(), address, words).await,
            _ => bare(size.parse().unwrap(), address, words).await,
        }
        ExitCode::SUCCESS
    })
}

async fn agents(size: u32, address: &str, mut words: mpsc::UnboundedReceiver<String>) {
    let mut swarm = Swarm::new(size, address).unwrap();
    while let Some(word) = words.recv().await {
        let began = Instant::now();
        match &*word {
            "attend" | "join" => swarm.attend(),
            "fail" => swarm.kill_a_trainer(),
            "stall" => swarm.stall(),
            _ => println!("{}", swarm.streams_dropped()),
        }
        if matches!(&*word, "join" | "fail") {
            swarm.await_next_attempt().await;
            println!("{}", began.elapsed().as_secs_f64());
        }
    }
}

/// A round is one message to each agent and one back. An agent answers a survey at once.
async fn bare(size: u32, address: &str, mut words: mpsc::UnboundedReceiver<String>) {
    let server = Bare { agents: Arc::default(), answers: watch::Sender::new(0) };
    let socket =
        tokio::net::TcpListener::from_std(listener::bind(address.parse().unwrap()).unwrap()).unwrap();
    let router = Server::builder().add_service(CoordinatorServer::new(server.clone()));
    tokio::spawn(router.serve_with_incoming(TcpIncoming::from(socket).with_nodelay(Some(true))));
    for survey in 1.. {
        let Some(_) = words.recv().await else { return };
        while server.agents.lock().unwrap().len() < size as usize {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        let began = Instant::now();
        server
            .agents
            .lock()
            .unwrap()
            .iter()
            .for_each(|agent| agent.send(Directive { survey, ..Directive::default() }).unwrap());
        server.answers.subscribe().wait_for(|answers| *answers == survey * u64::from(size)).await.unwrap();
        println!("{}", began.elapsed().as_secs_f64());
    }
}

#[derive(Clone)]
struct Bare {
    agents: Arc<Mutex<Vec<mpsc::UnboundedSender<Directive>>>>,
    answers: watch::Sender<u64>,
}

struct Session {
    reports: Streaming<Report>,
    surveys: mpsc::UnboundedReceiver<Directive>,
    answers: watch::Sender<u64>,
}

impl Stream for Session {
    type Item = Result<Directive, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Poll::Ready(survey) = self.surveys.poll_recv(context) {
                return Poll::Ready(survey.map(Ok));
            }
            match std::task::ready!(Pin::new(&mut self.reports).poll_next(context)) {
                Some(Ok(Report { stacks: Some(_), .. })) => self.answers.send_modify(|answers| *answers += 1),
                // Without an answer to its heartbeat an agent would redial.
                heartbeat => {
                    return Poll::Ready(heartbeat.map(|report| report.map(|_| Directive::default())));
                }
            }
        }
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Coordinator for Bare {
    type AttendStream = Session;

    async fn attend(&self, request: Request<Streaming<Report>>) -> Reply<Session> {
        let (sender, surveys) = mpsc::unbounded_channel();
        self.agents.lock().unwrap().push(sender);
        Ok(Response::new(Session { reports: request.into_inner(), surveys, answers: self.answers.clone() }))
    }

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::GetStatusResponse> {
        Err(Status::unimplemented(""))
    }

    async fn get_stacks(&self, _: Request<v1::GetStacksRequest>) -> Reply<v1::GetStacksResponse> {
        Err(Status::unimplemented(""))
    }

    async fn request_save(&self, _: Request<v1::SaveRequest>) -> Reply<v1::SaveOutcome> {
        Err(Status::unimplemented(""))
    }

    async fn get_logs(&self, _: Request<v1::LogQuery>) -> Reply<v1::Excerpt> {
        Err(Status::unimplemented(""))
    }

    async fn list_history(&self, _: Request<v1::HistoryQuery>) -> Reply<v1::Listing> {
        Err(Status::unimplemented(""))
    }

    async fn list_nodes(&self, _: Request<v1::HistoryQuery>) -> Reply<v1::Listing> {
        Err(Status::unimplemented(""))
    }

    async fn list_events(&self, _: Request<v1::ListEventsRequest>) -> Reply<v1::Listing> {
        Err(Status::unimplemented(""))
    }

    async fn list_jobs(&self, _: Request<v1::ListJobsRequest>) -> Reply<v1::ListJobsResponse> {
        Err(Status::unimplemented(""))
    }
}
