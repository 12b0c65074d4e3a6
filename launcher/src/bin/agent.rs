fn main() -> std::process::ExitCode {
    paceline_agent::main()
}
