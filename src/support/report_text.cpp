#include "support/report_text.h"

#include <algorithm>

namespace tegula {
namespace {

void add_section(std::vector<std::string>& lines, const char* title, const std::vector<Report::Entry>& entries) {
  if (!entries.empty()) lines.push_back(text("{}:", title));
  for (const Report::Entry& entry : entries) lines.push_back("  " + to_string(entry));
}

}  // namespace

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
  add_section(lines, "Variant for a call in which", report.call);
  add_section(lines, "GEMMs", report.gemms);
  add_section(lines, "Copies", report.copies);
  add_section(lines, "Global accesses", report.accesses);
  add_section(lines, "Conversions", report.conversions);
  add_section(lines, "Schedule", report.schedule);
  add_section(lines, "Skipped, costliest first", report.skipped);
  lines.emplace_back("Launches:");
  for (const Report::Resources& launch : report.launches) lines.push_back("  " + to_string(launch));
  return join(lines, "\n");
}

std::string describe_loss(const Report& usual, const Report& variant) {
  std::vector<std::string> causes, lost;
  for (const Report::Entry& entry : variant.call) causes.push_back(text("`{}` {}", entry.subject, entry.choice));
  for (const auto list : {&Report::gemms, &Report::copies, &Report::accesses}) {
    for (const Report::Entry& before : usual.*list) {
      const auto is_kept = [&](const Report::Entry& after) {
        return after.where.line == before.where.line && after.subject == before.subject &&
               after.choice == before.choice;
      };
      if (std::ranges::none_of(variant.*list, is_kept)) lost.push_back(text("{} ({})", before.subject, before.choice));
    }
  }
  return lost.empty() ? "" : text("since {}, it does without {}", join(causes, " and "), join(lost));
}

}  // namespace tegula
