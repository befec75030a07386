// Models indent fences as they please. CommonMark takes one that is too deep for text, and ends one
// in a list at a line that is too shallow. So each block is first moved to where it is expected.

const ITEM = /^ *(?:[-*+]|\d{1,9}[.)]) +/;
const OPENING = /^([ \t]*)(`{3,}(?!.*`)|~{3,})/;

const indentOf = (line) => line.search(/[^ \t]|$/);

export function alignFences(text) {
  let columns = []; // at which the text of each open list item starts
  let fence = null;
  const align = (line) => " ".repeat(fence.column) + line.slice(Math.min(fence.indent, indentOf(line)));

  function inCode(line) {
    const aligned = align(line);
    const isClosing = fence.closing.test(line) && indentOf(line) < fence.indent + 4;
    if (isClosing) fence = null;
    return aligned;
  }

  function inText(line) {
    const [marker = ""] = ITEM.exec(line) ?? [];
    if (line.trim()) columns = columns.filter((column) => column <= indentOf(line));
    if (marker) columns.push(marker.length);
    const [, space, mark] = OPENING.exec(line.slice(marker.length)) ?? [];
    if (!mark) return line;
    const closing = new RegExp(`^\\s*${mark[0]}{${mark.length},}\\s*$`);
    fence = { closing, indent: marker.length + space.length, column: columns.at(-1) ?? 0 };
    return marker ? line : align(line);
  }

  return text.split(/\r?\n/).map((line) => (fence ? inCode(line) : inText(line))).join("\n");
}
