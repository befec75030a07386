// Models indent fences as they please. CommonMark takes one that is too deep for text, and ends one
// in a list at a line that is too shallow. So each block is first moved to where it is expected.

const ITEM = /^ *(?:[-*+]|\d{1,9}[.)])[ \t]+/;
const OPENING = /^([ \t]*)(`{3,}(?!.*`)|~{3,})/;

const indentOf = (line) => line.search(/[^ \t]|$/);

export function alignFences(text) {
  const lines = text.split(/\r?\n/);
  let columns = []; // at which the text of each open list item starts
  for (let at = 0; at < lines.length; at += 1) {
    const [marker = ""] = ITEM.exec(lines[at]) ?? [];
    if (lines[at].trim()) columns = columns.filter((column) => column <= indentOf(lines[at].replace("\t", "    ")));
    if (marker) columns.push(marker.length);
    const rest = lines[at].slice(marker.length);
    const [, space, mark] = OPENING.exec(rest) ?? [];
    if (!mark) continue;
    const margin = " ".repeat(columns.at(-1) ?? 0);
    const indent = marker.replace(/\S/g, " ").replace(/ +\t/, "\t") + space;
    lines[at] = (marker.replaceAll("\t", " ") || margin) + rest.trimStart();
    at = alignBlock(lines, at + 1, mark, indent, margin);
  }
  return lines.join("\n");
}

// The code loses as much of its fence's indent as all of its lines have. Returns its closing line.
function alignBlock(lines, start, mark, indent, margin) {
  const closing = new RegExp(`^[ \\t]{0,${indent.length + 3}}${mark[0]}{${mark.length},}\\s*$`);
  let shared = indent;
  let end = start;
  for (; end < lines.length && !closing.test(lines[end]); end += 1) {
    while (lines[end].trim() && !lines[end].startsWith(shared)) shared = shared.slice(0, -1);
  }
  for (let at = start; at < end; at += 1) lines[at] = margin + lines[at].slice(shared.length);
  if (end < lines.length) lines[end] = margin + mark;
  return end;
}
