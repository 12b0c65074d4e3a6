fn main() -> std::process::ExitCode {
    paceline::main()
}
