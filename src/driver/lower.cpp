#include "driver/lower.h"

#include <algorithm>

#include "analysis/effects.h"
#include "emit/emit.h"

namespace tegula {
namespace {

void add_section(std::vector<std::string>& lines, const char* title, const std::vector<Report::Entry>& entries) {
  if (!entries.empty()) lines.push_back(text("{}:", title));
  for (const Report::Entry& entry : entries) lines.push_back("  " + to_string(entry));
}

}  // namespace

Target target_for(const Program& program, const Target& target) {
  const bool needs_fibers = target.blocks_are_tasks && std::ranges::any_of(program.launches, names_threads);
  return needs_fibers ? Target::host_fibers() : target;
}

Lowered lower(const Program& program, const Target& target, Variant variant, const PassObserver& observer) {
  Lowered lowered{.target = target_for(program, target)};
  lowered.artifact = emit(run_pipeline(program, lowered.target, variant, lowered.report, observer), lowered.target);
  lowered.report.launches.clear();
  for (const Artifact::Launch& launch : lowered.artifact.launches) {
    lowered.report.launches.push_back({.threads = launch.threads, .shared_bytes = launch.shared_bytes});
  }
  return lowered;
}

std::string to_string(const Report::Entry& entry) {
  std::string line = text("{}{}: {}", entry.where ? entry.where.brief() + "  " : "", entry.subject, entry.choice);
  if (entry.bytes != 0) line += text(", {} bytes", entry.bytes);
  if (!entry.reason.empty()) line += text(" ({})", entry.reason);
  return line;
}

std::string to_string(const Report::Resources& launch) {
  std::string line = text("{} threads, {} bytes of shared memory", launch.threads, launch.shared_bytes);
  if (launch.registers != 0) line += text(", {} registers, {} bytes spilled", launch.registers, launch.spilled_bytes);
  return line;
}

std::string to_string(const Report& report) {
  std::vector<std::string> lines;
  add_section(lines, "GEMMs", report.gemms);
  add_section(lines, "Copies", report.copies);
  add_section(lines, "Conversions", report.conversions);
  add_section(lines, "Schedule", report.schedule);
  lines.emplace_back("Launches:");
  for (const Report::Resources& launch : report.launches) lines.push_back("  " + to_string(launch));
  return join(lines, "\n");
}

}  // namespace tegula
